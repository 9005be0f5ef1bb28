"""Whether torch is there, loads, and has a card to run on."""

from __future__ import annotations

from collections.abc import Iterator

from ..catalogue import describe
from .findings import Finding, for_all
from .survey import Survey
from .torch_cuda import check_torch
from .torch_fixes import install_steps


def check_torch_package(survey: Survey) -> Iterator[Finding]:
    shell = survey.shell
    if survey.torch and not survey.torch_damage:
        return
    install = install_steps(survey.situation, shell) if survey.cards else [shell.pip("install", "torch")]
    if survey.torch:
        summary, found = (
            f"torch {survey.torch.version} has a native library that is missing or damaged.",
            survey.torch_damage,
        )
        fix = "\n".join([shell.pip("uninstall", "-y", "torch"), *install])
        yield Finding(describe("torch-dll-load-failed", summary=summary, fix=fix, library=found), for_all("fails"))
    elif survey.torch_folder:
        summary = "`import torch` finds a folder that holds no whole torch."
        fix = "\n".join(["If that folder is your own, rename it. Otherwise delete it, and:", *install])
        yield Finding(describe("torch-missing", summary=summary, fix=fix, folder=survey.torch_folder), for_all("fails"))
    else:
        yield Finding(
            describe("torch-missing", summary="torch is not installed.", fix="\n".join(install)), for_all("fails")
        )


def check_cards(survey: Survey) -> Iterator[Finding]:
    facts = survey.torch_on_cards
    if facts is None:
        return
    diagnoses = check_torch(facts)
    for diagnosis in diagnoses:
        if diagnosis.severity != "error":
            yield Finding(diagnosis)
        elif facts.usable:  # the job is not moved, so it fails on the one card and works on the other
            yield Finding(diagnosis, {"eager": "fails"})
        else:
            yield Finding(diagnosis, for_all("falls back"))
    if not diagnoses and not survey.cards and facts.torch.cuda:
        summary = "No NVIDIA card or driver is found, so a job can use only the CPU."
        yield Finding(describe("driver-unavailable", summary=summary, severity="info"))
