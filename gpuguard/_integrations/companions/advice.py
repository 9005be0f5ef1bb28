"""The diagnoses of this site, each with the package, the version and the command that fix it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath

from gpuguard._compat.toolkits import Release
from gpuguard._compat.wheels import companion_install
from gpuguard._core.fixes import Install, Manual, Note, Run, SetVariable, Step, Uninstall, one_of, package_changes
from gpuguard._core.record import Diagnosis
from gpuguard._diagnosis.catalogue import describe
from gpuguard._diagnosis.catalogue.advice import rebuild
from gpuguard._diagnosis.checks.torch_cuda import TorchOnGpus
from gpuguard._diagnosis.commands import Advice, Shell
from gpuguard._machine.cuda_wheels import Shadowed

from . import COMPANIONS
from .misfits import LACKS_ARCH, Misfit
from .packages import Package

_LONGEST_DETAIL = 300
_FIRST_XFORMERS_FOR_NEW_TRITON = Release(2, 7)  # the torch of xformers 0.0.30


def diagnose_misfit(misfit: Misfit, facts: TorchOnGpus, error: str = "") -> Diagnosis:
    shell = facts.shell
    steps = _install_ffmpeg(misfit.package, shell) if misfit.lacks_ffmpeg else _replace(misfit, facts)
    return describe(
        misfit.code,
        summary=misfit.summary,
        fix=shell.fix(*steps, is_exact=misfit.is_predicted),
        package=misfit.package.name,
        reason=misfit.detail[:_LONGEST_DETAIL],
        error=error[:_LONGEST_DETAIL],
    )


def _replace(misfit: Misfit, facts: TorchOnGpus) -> Advice:
    name, installed, torch = misfit.package.name, misfit.package.version, facts.torch.version
    now, is_api_moved = facts.constraints, misfit.code == "triton-version-mismatch"
    if name == "xformers" and is_api_moved and Release.parse(torch) < _FIRST_XFORMERS_FOR_NEW_TRITON:
        # No xformers for this torch takes the new Triton.
        triton = "triton-windows" if now.platform == "windows" else "triton"
        return [companion_install(triton, torch, now.platform) or Install((f"{triton}<3.3",))]
    if name in COMPANIONS and installed:
        facts = replace(facts, constraints=replace(now, companions={**now.companions, name: installed}))
    is_outdated = misfit.code == LACKS_ARCH and name == "bitsandbytes"
    is_planned = name in COMPANIONS or (misfit.code != LACKS_ARCH and name in now.applications)
    steps = facts.cure(name, is_outdated=is_outdated) if is_planned else []
    if package_changes(facts.shell.fix(*steps)):
        is_removable = name in COMPANIONS and installed and not is_api_moved
        return [one_of(steps, _remove(name, Note))] if is_removable else steps
    if name == "torchao":
        allowed = ",".join(str(pin.versions) for pin in now.pins if pin.package == name)
        also = f" and torchao{allowed}, which other packages need" if allowed else ""
        return [Note(f"No other release of torchao fits torch {torch}{also}."), Uninstall(("torchao",))]
    if name in COMPANIONS:  # they publish no source package
        by_hand: Advice = [f"Install the {name} that was built with torch {torch}, from where that torch came."]
    else:
        archs = sorted({gpu.arch for gpu in facts.usable}) if misfit.code == LACKS_ARCH else []
        by_hand = rebuild(name, {"installed": installed, "torch": torch}, archs)
    # Manual, so that `gpuguard fix` does not take the second way: nothing shows that the package is unused.
    return [*steps, one_of(facts.shell.fix(*by_hand).steps, _remove(name, Manual))]


def _remove(name: str, words: type[Note | Manual]) -> list[Step]:
    return [words(f"Or, if you do not use {name}:"), Uninstall((name,))]


def _install_ffmpeg(torchcodec: Package, shell: Shell) -> list[Step]:
    newest = torchcodec.missing_ffmpeg[-1]
    conda: list[Step] = [
        Note("Or, under conda:"),
        Run(("conda", "install", "-c", "conda-forge", f"ffmpeg<{newest + 1}")),
    ]
    if shell.is_windows:
        usable = min(newest, 7)  # the first Windows wheels ship a library for 8 that does not load
        by_hand = f'Install a "shared" build of FFmpeg {usable}, which has the DLLs, and add its bin folder to PATH.'
        return [one_of([Manual(by_hand)], conda)]
    return [one_of([Note("On Debian and Ubuntu:"), Run(("apt-get", "install", "ffmpeg"))], conda)]


def diagnose_shadowed(shadowed: Sequence[Shadowed], path: Sequence[str], shell: Shell) -> Diagnosis:
    first, culprits = shadowed[0], {each.other.parent for each in shadowed}
    kept = ":".join(entry for entry in path if PurePath(entry) not in culprits)
    return describe(
        "cuda-library-conflict",
        summary=f"LD_LIBRARY_PATH puts a {first.own.name} ahead of torch's own that {first.why}.",
        fix=shell.fix(SetVariable("LD_LIBRARY_PATH", kept or None)),
        folder=first.other.parent,
        libraries=" ".join(each.own.name for each in shadowed),
    )


def diagnose_unfound(libraries: Sequence[PurePath], user: str, path: Sequence[str], shell: Shell) -> Diagnosis:
    """For libraries that are installed as wheels, where nothing looks for them."""
    folders = list(dict.fromkeys(os.fspath(library.parent) for library in libraries))
    step: Step = SetVariable("LD_LIBRARY_PATH", ":".join([*folders, *path]))
    if shell.is_windows:
        step = Manual(f"Put this at the front of PATH: {';'.join(folders)}")
    summary = f"{user} needs {libraries[0].name}, which is installed as a wheel where the loader does not look first."
    return describe("cuda-library-conflict", summary=summary, fix=shell.fix(step), library=libraries[0])
