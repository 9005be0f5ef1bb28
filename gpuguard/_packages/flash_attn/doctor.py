"""Whether flash-attn and FlashAttention 3 load, and have kernels for the cards."""

import importlib.machinery
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpuguard._compat.architectures import Target
from gpuguard._compat.attention import FIRST_FLASH
from gpuguard._diagnosis.catalogue import describe
from gpuguard._diagnosis.checks.attention_packages import compiled_module, stack_of, why_it_does_not_load
from gpuguard._diagnosis.checks.findings import Doctor, Finding, Outcome
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._machine.fatbins import read_targets
from gpuguard._machine.packages import installed_version, package_folder

from . import FLASH_3, KERNELS_2, KERNELS_3
from .rules import flash_3_steps, flash_attn_steps, why_flash_unsupported

_FEATURE = "flash_attn"
_FALLS_BACK: dict[str, Outcome] = {_FEATURE: "falls back"}


@dataclass(frozen=True)
class FlashPackage:
    version: str
    is_flash_3: bool = False
    load_error: str = ""
    targets: tuple[Target, ...] = ()

    def __str__(self) -> str:
        return f"{'FlashAttention 3' if self.is_flash_3 else 'flash-attn'} {self.version}".strip()


def read_packages(machine: MachineInfo) -> tuple[FlashPackage, ...]:
    found = []
    folder = package_folder("flash_attn")
    if folder and (folder / "flash_attn_interface.py").exists():  # FlashAttention 4 has a folder of this name too
        found.append(_read(machine, folder.parent, installed_version("flash-attn") or "", is_flash_3=False))
    interface = importlib.machinery.PathFinder.find_spec(FLASH_3[0])
    version = installed_version("flash-attn-3") or installed_version("flashattn-hopper")
    if interface and interface.origin and version:
        found.append(_read(machine, Path(interface.origin).parent, version, is_flash_3=True))
    return tuple(found)


def _read(machine: MachineInfo, site: Path, version: str, *, is_flash_3: bool) -> FlashPackage:
    files = (compiled_module(site, name) for name in (KERNELS_3 if is_flash_3 else KERNELS_2))
    if (kernels := next(filter(None, files), None)) is None:
        return FlashPackage(version, is_flash_3, "it has no compiled module for this Python")
    return FlashPackage(version, is_flash_3, why_it_does_not_load([kernels], version, machine), read_targets(kernels))


def _packages(machine: MachineInfo) -> Sequence[FlashPackage]:
    return machine.packages[_FEATURE] or ()


def check_flash_attn(machine: MachineInfo) -> Iterator[Finding]:
    if not (machine.torch and machine.torch.cuda and machine.usable_gpus):
        return
    for package in _packages(machine):
        fix = machine.shell.fix(*(flash_3_steps if package.is_flash_3 else flash_attn_steps)(stack_of(machine)))
        if package.load_error:
            summary = f"{package} does not load: {package.load_error}."
            yield Finding(describe("extension-abi-mismatch", summary=summary, fix=fix), _FALLS_BACK)
            continue
        for arch in sorted({gpu.arch for gpu in machine.usable_gpus}):
            # With nothing known of a build, take it for an official one.
            targets = package.targets or (Target(FIRST_FLASH, is_ptx=True),)
            if reason := why_flash_unsupported(targets, arch, machine.torch.cuda, is_flash_3=package.is_flash_3):
                fault = describe("attention-kernel-wrong-arch", summary=f"{package} {reason}.", fix=fix)
                yield Finding(fault, _FALLS_BACK)


def _facts(machine: MachineInfo) -> dict[str, str]:
    packages = _packages(machine)
    return {"FlashAttention": ", ".join(map(str, packages))} if packages else {}


DOCTOR = Doctor(
    _FEATURE,
    [check_flash_attn],
    ["flash_attention"],
    read=read_packages,
    facts=_facts,
    is_absent=lambda machine, findings: not _packages(machine),
    needs_gpu=True,
)
