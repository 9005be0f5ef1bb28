"""Whether SageAttention loads, and has kernels for the cards. Triton's checks speak for its Triton kernels."""

from collections.abc import Iterator
from dataclasses import dataclass

from gpuguard._compat.architectures import Target, covers
from gpuguard._compat.attention import FIRST_FLASH
from gpuguard._diagnosis.catalogue import describe
from gpuguard._diagnosis.checks.attention_packages import compiled_module, stack_of, why_it_does_not_load
from gpuguard._diagnosis.checks.findings import Doctor, Finding, Outcome
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._machine.fatbins import read_targets
from gpuguard._machine.packages import installed_version, package_folder

from .rules import sage_steps

_FEATURE = "sageattention"
_FALLS_BACK: dict[str, Outcome] = {_FEATURE: "falls back"}
_TURING = 75  # the first with the 8-bit tensor cores that Sage 1 needs


@dataclass(frozen=True)
class SagePackage:
    version: str
    is_compiled: bool = False  # Sage 2
    load_error: str = ""
    targets: tuple[Target, ...] = ()


def read_package(machine: MachineInfo) -> SagePackage | None:
    folder, version = package_folder(_FEATURE), installed_version(_FEATURE) or ""
    if folder is None or not (folder / "core.py").exists():
        return None
    if not (folder / "quant.py").exists():
        return SagePackage(version)
    if (kernels := compiled_module(folder, "_fused")) is None:  # every other one is optional
        return SagePackage(version, True, "it has no compiled module for this Python")
    return SagePackage(version, True, why_it_does_not_load([kernels], version, machine), read_targets(kernels))


def _package(machine: MachineInfo) -> SagePackage | None:
    package: SagePackage | None = machine.packages[_FEATURE]
    return package


def check_sageattention(machine: MachineInfo) -> Iterator[Finding]:
    package = _package(machine)
    if not (package and machine.torch and machine.torch.cuda and machine.usable_gpus):
        return
    name, fix = f"SageAttention {package.version}".strip(), machine.shell.fix(*sage_steps(stack_of(machine)))
    if package.load_error:
        summary = f"{name} does not load: {package.load_error}."
        yield Finding(describe("extension-abi-mismatch", summary=summary, fix=fix), _FALLS_BACK)
        return
    # The builds for Windows send Turing to the Triton kernels.
    first = FIRST_FLASH if package.is_compiled and not machine.shell.is_windows else _TURING
    for arch in sorted({gpu.arch for gpu in machine.usable_gpus}):
        is_built = arch < FIRST_FLASH or not package.targets or covers(package.targets, arch, machine.torch.cuda)
        if arch < first or not is_built:
            reason = f"needs sm_{first} or later, and this card is" if is_built else "was not built for"
            fault = describe("attention-kernel-wrong-arch", summary=f"{name} {reason} sm_{arch}.", fix=fix)
            yield Finding(fault, _FALLS_BACK)


def _facts(machine: MachineInfo) -> dict[str, str]:
    package = _package(machine)
    return {"SageAttention": package.version} if package else {}


DOCTOR = Doctor(
    _FEATURE,
    [check_sageattention],
    ["sage_attention"],
    read=read_package,
    facts=_facts,
    is_absent=lambda machine, findings: _package(machine) is None,
    needs_gpu=True,
)
