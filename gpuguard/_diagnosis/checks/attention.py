"""Whether torch's attention and that of xformers have kernels for the cards."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ..._compat.attention import FIRST_FLASH, cutlass_flaw, operator_flaw
from ..._compat.builds import release_of
from ..._compat.install import INDEX, choose_build, xformers_call
from ..._compat.toolkits import Release
from ..._guards.sdpa import CHECKS_DTYPE_FROM
from ..._machine.gpus import Card
from ..catalogue import describe
from .findings import Finding
from .survey import Survey
from .torch_fixes import install_steps

_FIRST_WITH_BOUNDED_FLASH_3 = "2.9.1"  # the torch of xformers 0.0.33


def _usable(survey: Survey) -> tuple[Card, ...]:
    return survey.torch_on_cards.usable if survey.torch_on_cards else ()


def _install_torch(survey: Survey, version: str | None) -> str:
    return "\n".join(install_steps(replace(survey.situation, torch=version), survey.shell))


def check_sdpa(survey: Survey) -> Iterator[Finding]:
    if survey.torch is None:
        return
    for card in _usable(survey):
        if flaw := cutlass_flaw(survey.torch.targets, card.arch):
            summary = f"torch's memory-efficient attention {flaw}."
            fix = _install_torch(survey, survey.torch.version)
            yield Finding(describe("attention-kernel-wrong-arch", summary=summary, fix=fix), {"sdpa": "falls back"})
        elif card.arch < FIRST_FLASH and Release.parse(survey.torch.version) < CHECKS_DTYPE_FROM:
            summary = f"torch {survey.torch.version} sends bfloat16 attention to a kernel that {card} lacks."
            fix = f"Use float16 or float32, or a newer torch:\n{_install_torch(survey, str(CHECKS_DTYPE_FROM))}"
            yield Finding(describe("dtype-unsupported-on-gpu", summary=summary, fix=fix), {"sdpa": "falls back"})


def check_xformers(survey: Survey) -> Iterator[Finding]:
    xformers, torch = survey.xformers, survey.torch
    if not (xformers and torch and torch.cuda and _usable(survey)):
        return
    name, built_for = f"xformers {xformers.version}", xformers.built_for_torch
    if xformers.lacks_mslk:
        summary = f"{name} keeps its attention in the mslk package, which is missing or an empty placeholder."
        index = f"{INDEX}/cu{torch.cuda.major}{torch.cuda.minor}"
        fix = survey.shell.pip("install", "--upgrade", "--no-deps", "mslk", "--index-url", index)
        yield Finding(describe("xformers-dependency", summary=summary, fix=fix), {"xformers": "falls back"})
    elif built_for and not xformers.has_stable_abi and Release.parse(built_for) != Release.parse(torch.version):
        summary = f"{name} was built for torch {built_for}, not {torch.version}."
        fault = describe("extension-abi-mismatch", summary=summary, fix=_matching_xformers(survey, torch.version))
        yield Finding(fault, {"xformers": "falls back"})
    else:
        for card in _usable(survey):
            yield from _check_operators(survey, card)


def _matching_xformers(survey: Survey, torch: str) -> str | None:
    build = choose_build(survey.situation)
    return survey.shell.pip(*xformers_call(build)) if build and build.release == release_of(torch) else None


def _check_operators(survey: Survey, card: Card) -> Iterator[Finding]:
    assert survey.xformers
    name, operators = f"xformers {survey.xformers.version}", survey.xformers.operators
    first_arch = {"fa3": 90, "flshatt": FIRST_FLASH}  # below these, xformers itself passes the operator over
    offered = [operator for operator in operators if card.arch >= first_arch.get(operator, 0)]
    flaws = {operator: operator_flaw(operator, survey.xformers.targets, card.arch) for operator in offered}
    if flawed := next((operator for operator, flaw in flaws.items() if flaw), None):
        summary = f"{name} chooses the operator {flawed}, which {flaws[flawed]}."
        fix = _install_torch(survey, _FIRST_WITH_BOUNDED_FLASH_3 if flawed == "fa3" else None)
        fault = describe("attention-kernel-wrong-arch", summary=summary, fix=fix)
        yield Finding(fault, {"xformers": "falls back" if flawed == "cutlass" else "repaired"})
    elif card.arch < FIRST_FLASH:
        summary = f"{name} has no bfloat16 attention for {card}; float16 and float32 work."
        fault = describe("dtype-unsupported-on-gpu", summary=summary, severity="warning")
        yield Finding(fault, {"xformers": "falls back"})
