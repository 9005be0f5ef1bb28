"""CUDA libraries that LD_LIBRARY_PATH, or PATH on Windows, puts in the place of the right ones."""

import re
from collections.abc import Iterator

from gpuguard._core.fixes import SetVariable
from gpuguard._diagnosis.catalogue import describe
from gpuguard._diagnosis.checks.findings import Finding, for_all
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._machine.libraries import LibraryFolder

_WSL_DRIVERS = "/usr/lib/wsl"


def check_driver_library(machine: MachineInfo) -> Iterator[Finding]:
    if not (machine.torch and machine.torch.cuda and machine.gpus):
        return
    path = machine.libraries.path
    first = next((folder for folder in path if folder.libcuda), None)
    if first and (unfit := _unfit_libcuda(first, machine)):
        summary = f"LD_LIBRARY_PATH puts {unfit} ahead of the driver's own libcuda."
        culprits = [folder for folder in path if _unfit_libcuda(folder, machine)]
        fault = describe(
            "driver-library-mismatch", summary=summary, fix=_without(culprits, machine), libcuda=first.libcuda
        )
        yield Finding(fault, for_all("fails"))


def check_other_versions(machine: MachineInfo) -> Iterator[Finding]:
    """These lack nothing that torch needs, but another package may load them first."""
    culprits = [folder for folder in machine.libraries.path if folder.shadows]
    if culprits and machine.torch and machine.torch.cuda and machine.gpus:
        variable = "PATH" if machine.shell.is_windows else "LD_LIBRARY_PATH"
        fault = describe(
            "cuda-library-conflict",
            summary=f"{variable} has other versions of torch's CUDA libraries, and a mixture may not load.",
            fix=_without(culprits, machine),
            severity="warning",
            folder=culprits[0].entry,
            libraries=" ".join(culprits[0].shadows),
        )
        yield Finding(fault)


def _unfit_libcuda(folder: LibraryFolder, machine: MachineInfo) -> str:
    libcuda, driver = folder.libcuda, machine.nvml.driver
    if libcuda is None:
        return ""
    if "stubs" in libcuda.parts:
        return "a toolkit's stub"
    if machine.libraries.is_wsl and not libcuda.is_relative_to(_WSL_DRIVERS):
        # A container under WSL gets Windows' driver as libcuda.so.1 or .1.1; a Linux driver carries its version.
        return "a Linux driver's library, which cannot work under WSL," if _branch(libcuda.name) else ""
    branch = _branch(libcuda.name)  # a newer one is NVIDIA's forward compatibility
    is_stale = driver and branch and branch < int(driver.version.partition(".")[0])
    return f"the library of driver {branch}" if is_stale else ""


def _branch(name: str) -> int | None:
    match = re.fullmatch(r"libcuda\.so\.(\d{3,})\..*", name)
    return int(match[1]) if match else None


def _without(culprits: list[LibraryFolder], machine: MachineInfo) -> str:
    if machine.shell.is_windows:  # too long to paste, and a change of it lasts only when made in the system's settings
        return machine.shell.fix(f"Take this off PATH: {';'.join(folder.entry for folder in culprits)}")
    kept = ":".join(folder.entry for folder in machine.libraries.path if folder not in culprits)
    return machine.shell.fix(SetVariable("LD_LIBRARY_PATH", kept or None))
