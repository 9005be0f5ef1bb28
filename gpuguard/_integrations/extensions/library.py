"""One loaded extension: which cards it lacks, and the fault that a call on such a card meets."""

from __future__ import annotations

import functools
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import torch

from gpuguard._compat.architectures import Target, covers
from gpuguard._compat.toolkits import Release
from gpuguard._core import policy
from gpuguard._core.ladder import Fault, forced_fault
from gpuguard._core.patches import Patches
from gpuguard._machine.fatbins import read_targets
from gpuguard._machine.gpus import name_gpu
from gpuguard._machine.native_code import links_torch
from gpuguard._machine.suspects import has_suspect_gpu
from gpuguard._packages import PROFILES

from . import SITE

_HAVE_OWN_GUARDS = tuple(word for each in PROFILES if each.has_own_row for word in (*each.modules, *each.compiled))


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

    def _diagnose(self, arch: int) -> Fault:
        from gpuguard._diagnosis.checks import installed, misfits
        from gpuguard._machine.companions import Package

        package = replace(installed.installed_package(self.package) or Package(self.package, ""), targets=self.targets)
        if self.why_unusable:
            misfit = misfits.Misfit("extension-abi-mismatch", package, self.why_unusable)
        else:
            misfit = misfits.lack_of_arch(package, name_gpu(arch)) if self.targets else misfits.lack_of_cuda(package)
        return Fault(
            installed.diagnose(misfit), SITE, self.path.name, RuntimeError if self.targets else NotImplementedError
        )


def check_library(file: str, module: ModuleType | None, patches: Patches) -> None:
    path = Path(file)
    package = module.__name__.partition(".")[0] if module else _package_at(path)
    if package.startswith(_HAVE_OWN_GUARDS) or not links_torch(path):
        return
    extension = Extension(path, package)
    if extension.is_suspect or SITE in policy.settings.forced:
        from .operators import serve_operators

        serve_operators(extension, patches)
    if extension.is_suspect and module and extension.targets:
        from .functions import stop_launches

        stop_launches(extension, module, patches)


def _package_at(library: Path) -> str:
    """The top-level package whose folder holds the library, or else the library's own name."""
    folders = (folder for folder in reversed(library.parents) if folder.name in sys.modules)
    packages = (folder.name for folder in folders if (folder / "__init__.py").exists())
    return next(packages, library.name.partition(".")[0])
