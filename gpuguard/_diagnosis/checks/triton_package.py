"""Whether the one right Triton is installed, and can compile for the cards."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from ..._compat.builds import release_of
from ..._compat.install import triton_windows_requirement
from ..._compat.toolkits import Release
from ..catalogue import describe
from ..record import Diagnosis
from .findings import WITHOUT_TRITON, Finding, for_kernels
from .survey import Assembly, Survey
from .torch_fixes import install_steps

FIRST_INDUCTOR_ARCH = 70


def wanted_release(survey: Survey) -> Release | None:
    """The Triton that this torch was built for. None: unknown."""
    release = release_of(survey.torch.version) if survey.torch else None
    if survey.host.windows and release and release.triton_windows:
        return Release.parse(release.triton_windows)
    version = re.search(r"\d+\.\d+", survey.triton.torch_asks_for or (release.triton if release else ""))
    return Release.parse(version[0]) if version else None


def install_triton(survey: Survey, *options: str) -> list[str]:
    release, wanted = release_of(survey.torch.version) if survey.torch else None, wanted_release(survey)
    if survey.host.windows and release and not release.triton_windows:
        companions = {**survey.situation.companions, "triton-windows": "0.0"}
        steps = install_steps(replace(survey.situation, companions=companions), survey.shell)
        return [f"No triton-windows is known for torch {release.torch}. The nearest torch that has one:", *steps]
    if survey.host.windows:
        requirement = triton_windows_requirement(str(wanted)) if wanted else "triton-windows"
    else:
        pin = survey.triton.torch_asks_for.partition("+")[0]  # a nightly's pin names a commit
        requirement = f"triton{pin or (f'=={release.triton}' if release else '')}"
    return [survey.shell.pip("install", *options, requirement)]


def reinstall_triton(survey: Survey) -> list[str]:
    installed = survey.triton.distributions
    return [*([survey.shell.pip("uninstall", "-y", *installed)] if installed else []), *install_triton(survey)]


def check_triton_package(survey: Survey) -> Iterator[Finding]:
    triton = survey.triton
    installed = ", ".join(f"{name} {version}" for name, version in triton.distributions.items())
    reinstall = "\n".join(reinstall_triton(survey))
    if triton.impostor or (triton.distributions and not triton.version):
        summary = "`import triton` finds no whole Triton."
        fix = f"If that is a file or a folder of your own, rename it. Otherwise:\n{reinstall}"
        fault = describe("triton-install-conflict", summary=summary, fix=fix, path=triton.impostor, installed=installed)
        yield Finding(fault, WITHOUT_TRITON)
    elif len(triton.distributions) > 1:
        summary = f"Several Tritons are installed, and they overwrite each other's files: {installed}."
        if "triton-windows" in triton.distributions:
            yield Finding(describe("triton-install-conflict", summary=summary, fix=reinstall), WITHOUT_TRITON)
        else:  # a nightly torch beside a library that asks for triton, which often works
            yield Finding(describe("triton-install-conflict", summary=summary, fix=reinstall, severity="warning"))
    elif triton.damaged_library:
        summary = "Triton's native library is missing or damaged."
        fault = describe("libtriton-load-failed", summary=summary, fix=reinstall, library=triton.damaged_library)
        yield Finding(fault, WITHOUT_TRITON)
    elif not triton.version and survey.has_usable_card and _inductor_takes_a_card(survey):
        yield Finding(describe("triton-missing", fix="\n".join(install_triton(survey))), WITHOUT_TRITON)


def _inductor_takes_a_card(survey: Survey) -> bool:
    return any(card.arch >= FIRST_INDUCTOR_ARCH for card in survey.cards)


def _is_mismatched(survey: Survey) -> bool:
    wanted = wanted_release(survey)
    return bool(wanted and survey.triton.version and Release.parse(survey.triton.version) != wanted)


def check_triton_release(survey: Survey) -> Iterator[Finding]:
    version, wanted = survey.triton.version, wanted_release(survey)
    if not (survey.cards and survey.torch and version and wanted and _is_mismatched(survey)):
        return
    # Inductor keeps its support for older Tritons, but cannot know what a newer one has removed.
    is_newer = Release.parse(version) > wanted
    fault = describe(
        "triton-version-mismatch",
        summary=f"torch {survey.torch.version} goes with Triton {wanted}, but {version} is installed.",
        fix="\n".join(install_triton(survey)),
        severity=None if is_newer else "warning",
    )
    yield Finding(fault, {"torch.compile": "falls back"} if is_newer else {})


def check_inductor(survey: Survey) -> Iterator[Finding]:
    if card := next((card for card in survey.cards if card.arch < FIRST_INDUCTOR_ARCH), None):
        summary = f"Inductor refuses {card}: it needs sm_{FIRST_INDUCTOR_ARCH} or later, under any torch."
        fix = f"Run without torch.compile:\n{survey.shell.set_variable('TORCHDYNAMO_DISABLE', '1')}"
        yield Finding(describe("gpu-too-old-for-triton", summary=summary, fix=fix), {"torch.compile": "falls back"})


def check_assemblies(survey: Survey) -> Iterator[Finding]:
    for assembly in survey.assemblies:
        if assembly.fault:
            fault = _with_exact_fix(assembly.fault, assembly, survey)
            yield Finding(fault, for_kernels("repaired" if assembly.is_repairable else "falls back"))


def _with_exact_fix(fault: Diagnosis, assembly: Assembly, survey: Survey) -> Diagnosis:
    if fault.code == "triton-too-old-for-gpu":
        if survey.has_usable_card and _is_mismatched(survey):
            return replace(fault, fix="\n".join(install_triton(survey)))
        situation = replace(survey.situation, torch=None) if survey.has_usable_card else survey.situation
        return replace(fault, fix="\n".join(install_steps(situation, survey.shell)))
    toolkit, ptxas = survey.libraries.cuda_path, assembly.ptxas
    is_named = assembly.variable in survey.libraries.ptxas_variables
    if survey.host.windows and toolkit and ptxas and ptxas.path.is_relative_to(toolkit) and not is_named:
        steps = ["That ptxas comes from CUDA_PATH. A newer triton-windows brings its own, and takes that first:"]
        steps += [*install_triton(survey, "--upgrade"), "Or:", fault.fix]
        return replace(fault, evidence={**fault.evidence, "CUDA_PATH": str(toolkit)}, fix="\n".join(steps))
    return fault


def check_ptxas_variable(survey: Survey) -> Iterator[Finding]:
    """triton-windows has read two names in turn, and each release ignores the other."""
    variables = survey.libraries.ptxas_variables
    for read in dict.fromkeys(assembly.variable for assembly in survey.assemblies):
        other = read.replace(".EXE", "") if ".EXE" in read else read.replace("_PATH", ".EXE_PATH")
        if other in variables and variables[other] != variables.get(read):
            summary = f"{other} is set, but Triton {survey.triton.version} reads {read}."
            fix = survey.shell.set_variable(read, variables[other])
            yield Finding(Diagnosis("ptxas-variable-ignored", "warning", summary, {other: variables[other]}, fix))
