"""Whether torch's CUDA libraries are there, and are the ones that the loader takes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import NamedTuple

from gpuguard._core.fixes import Install
from gpuguard._diagnosis.catalogue import describe
from gpuguard._diagnosis.checks.findings import Doctor, Finding, for_all
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._diagnosis.commands import Advice
from gpuguard._machine.cuda_wheels import Shadowed, find_shadowed, unreachable_nvrtc_builtins
from gpuguard._machine.torch_needs import Unloadable, find_unloadable
from gpuguard._packages.profile import SITE

from .advice import diagnose_shadowed, diagnose_unfound
from .library_path import check_driver_library, check_other_versions


class TorchsLibraries(NamedTuple):
    unloadable: Sequence[Unloadable] = ()
    shadowed: Sequence[Shadowed] = ()
    unreachable_builtins: Path | None = None


def _read(machine: MachineInfo) -> TorchsLibraries | None:
    if not (machine.torch and (torch := machine.torch_folder)):
        return None
    return TorchsLibraries(find_unloadable(torch), find_shadowed(torch), unreachable_nvrtc_builtins(torch))


def _libraries(machine: MachineInfo) -> TorchsLibraries:
    return machine.packages["cuda_libraries"] or TorchsLibraries()


def check_they_load(machine: MachineInfo) -> Iterator[Finding]:
    if not (machine.torch and (unloadable := _libraries(machine).unloadable)):
        return
    first, wheels = unloadable[0], tuple(dict.fromkeys(each.requirement or "" for each in unloadable))
    summary = f"torch {machine.torch.version} cannot be imported: it needs {first.library}, which {first.why}."
    steps: Advice = [Install(wheels, no_deps=True, reinstall=True)]
    if not all(wheels):  # conda's torch, or the user's own build
        steps = [f"Install the CUDA {machine.torch.cuda} libraries that it was built with, from where it came."]
    libraries = " ".join(each.library for each in unloadable)
    fault = describe("cuda-library-conflict", summary=summary, fix=machine.shell.fix(*steps), libraries=libraries)
    yield Finding(fault, for_all("fails"))


def check_they_are_found(machine: MachineInfo) -> Iterator[Finding]:
    if shadowed := _libraries(machine).shadowed:
        path = [folder.entry for folder in machine.libraries.path]
        yield Finding(diagnose_shadowed(shadowed, path, machine.shell), {SITE: "repaired"})
    else:
        yield from check_other_versions(machine)
    if builtins := _libraries(machine).unreachable_builtins:
        yield unfound_finding([builtins], "NVRTC", machine)


def unfound_finding(libraries: Sequence[PurePath], user: str, machine: MachineInfo) -> Finding:
    """A warning, since importing torch first may load them."""
    fault = diagnose_unfound(libraries, user, [folder.entry for folder in machine.libraries.path], machine.shell)
    return Finding(replace(fault, severity="warning"), {SITE: "repaired"})


DOCTOR = Doctor(SITE, [check_they_load, check_driver_library, check_they_are_found], read=_read)
