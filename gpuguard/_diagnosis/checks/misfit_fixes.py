"""The diagnosis of a package that does not fit, with the version and the command that fix it."""

import re
from collections.abc import Iterator
from dataclasses import replace

from gpuguard._compat.companions import builds_of, companion_install
from gpuguard._compat.toolkits import Release
from gpuguard._core.fixes import Install, Manual, Note, Run, Step, Uninstall, one_of, package_changes
from gpuguard._core.record import Diagnosis
from gpuguard._diagnosis.catalogue import describe
from gpuguard._diagnosis.catalogue.advice import rebuild
from gpuguard._diagnosis.commands import Advice, Shell
from gpuguard._machine.companions import Package
from gpuguard._machine.inventory import installed_distributions
from gpuguard._machine.sources import source_of
from gpuguard._packages import COMPANIONS, profile_of

from .machine_info import MachineInfo
from .misfits import LACKS_ARCH, Misfit

_LONGEST_DETAIL = 300


def diagnose_misfit(misfit: Misfit, machine: MachineInfo, error: str = "") -> Diagnosis:
    shell = machine.shell
    steps = _install_ffmpeg(misfit.package, shell) if misfit.lacks_ffmpeg else _replace(misfit, machine)
    return describe(
        misfit.code,
        summary=misfit.summary,
        fix=shell.fix(*steps, is_exact=misfit.is_predicted),
        package=misfit.package.name,
        reason=misfit.detail[:_LONGEST_DETAIL],
        error=error[:_LONGEST_DETAIL],
    )


def _replace(misfit: Misfit, machine: MachineInfo) -> Advice:
    name, installed, torch = misfit.package.name, misfit.package.version, machine.build.version
    now, is_api_moved = machine.constraints, misfit.code == "triton-version-mismatch"
    builds = builds_of(name)
    if is_api_moved and builds.takes_new_triton_from and Release.parse(torch) < builds.takes_new_triton_from:
        triton = "triton-windows" if now.platform == "windows" else "triton"
        return [companion_install(triton, torch, now.platform) or Install((f"{triton}<3.3",))]
    if name in COMPANIONS and installed:
        machine = machine.but(constraints=replace(now, companions={**now.companions, name: installed}))
    is_outdated = misfit.code == LACKS_ARCH and builds.adds_cards
    is_planned = name in COMPANIONS or (misfit.code != LACKS_ARCH and name in now.applications)
    steps = machine.cure(name, is_outdated=is_outdated) if is_planned else []
    if package_changes(machine.shell.fix(*steps)):
        is_removable = name in COMPANIONS and installed and not is_api_moved
        return [one_of(steps, _remove(name, Note))] if is_removable else steps
    if builds.is_removed_if_unfit:
        also = f" and {name}{allowed}, which other packages need" if (allowed := now.allowed(name)) else ""
        return [Note(f"No other release of {name} fits torch {torch}{also}."), Uninstall((name,))]
    if name in COMPANIONS:  # they publish no source package
        by_hand: Advice = [f"Install the {name} that was built with torch {torch}, from where that torch came."]
    else:
        archs = sorted({gpu.arch for gpu in machine.usable_gpus}) if misfit.code == LACKS_ARCH else []
        by_hand = rebuild(name, {"installed": installed, "torch": torch}, archs)
        by_hand = [*by_hand, *_on_request(name, machine)]
    # Manual, so that `gpuguard fix` does not take the second way: nothing shows that the package is unused.
    return [*steps, one_of(machine.shell.fix(*by_hand).steps, _remove(name, Manual))]


def _on_request(name: str, machine: MachineInfo) -> Iterator[Note]:
    """What `gpuguard fix` does for an extension only when it is told to."""
    package, cuda = installed_distributions().get(name), machine.build.cuda
    if not (package and cuda and machine.has_usable_gpu):
        return
    if source_of(package)[0] and re.fullmatch(r"[a-z0-9-]+", name):
        yield Note(f"`gpuguard fix --build {name}` builds it for you, checks the result and can undo it.")
    if profile_of(name).prebuilt_at and not machine.shell.is_windows:
        index = profile_of(name).prebuilt_at.format(variant=f"cu{cuda.major}{cuda.minor}")
        yield Note(
            f"A third party has wheels of it for some releases of torch: `gpuguard fix --extension-index {index}`"
        )


def _remove(name: str, words: type[Note | Manual]) -> list[Step]:
    return [words(f"Or, if you do not use {name}:"), Uninstall((name,))]


def _install_ffmpeg(package: Package, shell: Shell) -> list[Step]:
    newest = package.missing_ffmpeg[-1]
    conda: list[Step] = [
        Note("Or, under conda:"),
        Run(("conda", "install", "-c", "conda-forge", f"ffmpeg<{newest + 1}")),
    ]
    if shell.is_windows:
        usable = min(newest, 7)  # the first Windows wheels ship a library for 8 that does not load
        by_hand = f'Install a "shared" build of FFmpeg {usable}, which has the DLLs, and add its bin folder to PATH.'
        return [one_of([Manual(by_hand)], conda)]
    return [one_of([Note("On Debian and Ubuntu:"), Run(("apt-get", "install", "ffmpeg"))], conda)]
