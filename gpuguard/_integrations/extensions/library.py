"""One loaded extension: which cards it lacks, and the fault that a call on such a card meets."""

from __future__ import annotations

import functools
from dataclasses import replace
from pathlib import Path

import torch

from gpuguard._borrowing.state import borrowing
from gpuguard._compat.architectures import Target, covers
from gpuguard._compat.toolkits import Release
from gpuguard._core.ladder import Fault, forced_fault
from gpuguard._machine.fatbins import read_targets
from gpuguard._machine.gpus import name_gpu
from gpuguard._machine.suspects import has_suspect_gpu
from gpuguard._packages import COMPANIONS

from . import SITE

IMPLICIT, EXPLICIT = "CompositeImplicitAutograd", "CompositeExplicitAutograd"  # keys of kernels for any device


class Extension:
    def __init__(self, path: Path, package: str, why_unusable: str = "") -> None:
        """`why_unusable` puts its CUDA kernels out of use, whatever they are built for."""
        self.path, self.package, self.why_unusable = path, package, why_unusable
        self.targets: tuple[Target, ...] = read_targets(path)
        self._faults: dict[torch.device, Fault | None] = {}

    def lacks(self, arch: int) -> bool:
        return bool(self.why_unusable) or not covers(self.targets, arch, Release.parse(torch.version.cuda or "0.0"))

    @functools.cached_property
    def is_suspect(self) -> bool:
        return not self.targets or has_suspect_gpu(lambda arch, driver: self.lacks(arch))

    def fault_on(self, device: torch.device) -> Fault | None:
        """None: its own kernels serve that card."""
        if device not in self._faults:
            major, minor = torch.cuda.get_device_capability(device)
            arch = major * 10 + minor
            self._faults[device] = self._diagnose(arch) if self.lacks(arch) else None
        return self._faults[device]

    @functools.cached_property
    def rehearsal(self) -> Fault:
        return forced_fault(SITE, self.path.name)

    def _distribution(self) -> tuple[str, str]:
        """The name and the version. An installer knows it by another name than Python does."""
        from gpuguard._machine.inventory import installed_distributions

        for name, each in installed_distributions().items():
            if self.path.resolve() in map(Path.resolve, each.files(self.path.name)):
                return name, each.version
        return self.package, ""

    def _diagnose(self, arch: int) -> Fault:
        from gpuguard._diagnosis.checks import installed, misfits
        from gpuguard._machine.companions import Package

        if self.package in COMPANIONS and borrowing.fault and not borrowing.fault.is_forced:  # one fix cures both
            return Fault(borrowing.fault.diagnosis, SITE, self.path.name)
        known = installed.installed_package(self.package)
        package = replace(known or Package(*self._distribution()), targets=self.targets)
        if self.why_unusable:
            misfit = misfits.Misfit("extension-abi-mismatch", package, self.why_unusable)
        else:
            misfit = misfits.lack_of_arch(package, name_gpu(arch)) if self.targets else misfits.lack_of_cuda(package)
        return Fault(
            installed.diagnose(misfit), SITE, self.path.name, RuntimeError if self.targets else NotImplementedError
        )
