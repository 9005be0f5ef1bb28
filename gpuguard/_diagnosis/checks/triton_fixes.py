"""Which Triton goes with this torch, and the commands that install it."""

import re

from gpuguard._compat.builds import release_of
from gpuguard._compat.planner import choose_build
from gpuguard._compat.toolkits import Release
from gpuguard._compat.wheels import triton_windows_requirement
from gpuguard._core.fixes import Install, Manual, Note, Step, Uninstall

from .machine_info import MachineInfo
from .torch_fixes import install_steps

FIRST_INDUCTOR_ARCH = 70


def wanted_release(machine: MachineInfo) -> Release | None:
    """The Triton that this torch was built for. None: unknown."""
    release = release_of(machine.torch.version) if machine.torch else None
    if machine.host.windows and release and release.triton_windows:
        return Release.parse(release.triton_windows)
    version = re.search(r"\d+\.\d+", machine.triton.torch_asks_for or (release.triton if release else ""))
    return Release.parse(version[0]) if version else None


def install_triton(machine: MachineInfo, *, upgrade: bool = False) -> list[Step]:
    release, wanted = release_of(machine.torch.version) if machine.torch else None, wanted_release(machine)
    if machine.host.windows and release and not release.triton_windows:
        why = f"No triton-windows is known for torch {release.torch}."
        steps = machine.cure("triton-windows")
        return [Note(why), *steps] if steps else [Manual(why)]
    if machine.host.windows:
        requirement = triton_windows_requirement(str(wanted)) if wanted else "triton-windows"
    else:
        pin = machine.triton.torch_asks_for.partition("+")[0]  # a nightly's pin names a commit
        requirement = f"triton{pin or (f'=={release.triton}' if release else '')}"
    return [Install((requirement,), upgrade=upgrade)]


def reinstall_triton(machine: MachineInfo) -> list[Step]:
    installed = machine.triton.distributions
    return [*([Uninstall(tuple(installed))] if installed else []), *install_triton(machine)]


def is_mismatched(machine: MachineInfo) -> bool:
    wanted = wanted_release(machine)
    return bool(wanted and machine.triton.version and Release.parse(machine.triton.version) != wanted)


def newer_triton(machine: MachineInfo) -> list[Step]:
    """For a card that the installed one does not know. Empty: the tables know none."""
    if not machine.has_usable_gpu:
        return install_steps(machine.constraints, machine.shell)
    if is_mismatched(machine):
        return install_triton(machine)
    is_known = str(choose_build(machine.constraints)) != machine.constraints.torch  # or the table sees no fault in it
    return machine.cure("torch") if is_known else []
