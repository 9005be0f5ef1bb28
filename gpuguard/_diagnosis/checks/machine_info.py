"""The one record of this machine. It imports no torch, and reads each fact when that is first asked for."""

import re
import sys
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from gpuguard._compat.architectures import covers
from gpuguard._compat.builds import MismatchCode, mismatch_codes
from gpuguard._compat.install import InstallConstraints, Request
from gpuguard._compat.planner import choose_build
from gpuguard._core.fixes import Step
from gpuguard._diagnosis.commands import Shell, this_shell
from gpuguard._machine.constraints import read_constraints
from gpuguard._machine.driver import driver_fault
from gpuguard._machine.gpus import Gpu, NvmlInfo, read_nvml, visible_gpus
from gpuguard._machine.host import Host, read_host
from gpuguard._machine.libraries import Libraries, read_libraries
from gpuguard._machine.packages import package_folder
from gpuguard._machine.torch_build import TorchBuild, first_damaged_library, imported_build, read_build
from gpuguard._machine.triton_package import TritonPackage, read_triton_package

from .toolchain import Toolchain, read_toolchains
from .torch_fixes import JETSON_ARCHS, planned


class MachineInfo:
    packages: Mapping[str, Any] = {}  # what each of the doctor's readers found, by the name of its folder

    def __init__(self, **known: object) -> None:
        vars(self).update(known)

    def but(self, **changes: object) -> "MachineInfo":
        return MachineInfo(**vars(self) | changes)

    def read_now(self) -> "MachineInfo":
        """For a caller that is about to change the machine, or must not read it later."""
        for name, fact in vars(MachineInfo).items():
            if isinstance(fact, cached_property):
                getattr(self, name)
        return self

    @cached_property
    def nvml(self) -> NvmlInfo:
        return read_nvml()

    @cached_property
    def gpus(self) -> tuple[Gpu, ...]:
        """The visible ones."""
        return visible_gpus()

    @cached_property
    def driver_fault(self) -> str | None:
        return driver_fault(self.nvml)

    @cached_property
    def torch_folder(self) -> Path | None:
        return package_folder("torch")

    @cached_property
    def torch(self) -> TorchBuild | None:
        if (imported := sys.modules.get("torch")) and hasattr(imported, "version") and hasattr(imported, "_C"):
            return imported_build(imported)
        return read_build(self.torch_folder) if self.torch_folder else None

    @cached_property
    def torch_damage(self) -> Path | None:
        return first_damaged_library(self.torch_folder) if self.torch_folder else None

    @cached_property
    def triton(self) -> TritonPackage:
        return read_triton_package()

    @cached_property
    def toolchains(self) -> list[Toolchain]:
        """One for each kind of card. It runs ptxas, so it is slow."""
        return read_toolchains(self.archs, self.triton.version) if self.triton.version else []

    @cached_property
    def host(self) -> Host:
        return read_host()

    @cached_property
    def libraries(self) -> Libraries:
        return read_libraries(self.torch_folder)

    @cached_property
    def constraints(self) -> InstallConstraints:
        """The planner's input."""
        return read_constraints(self.torch, self.archs)

    @cached_property
    def shell(self) -> Shell:
        return this_shell()

    @property
    def build(self) -> TorchBuild:
        """torch's, in a check that runs only beside one."""
        assert self.torch is not None
        return self.torch

    @property
    def archs(self) -> list[int]:
        """Those of the visible cards, the oldest first."""
        return sorted({gpu.arch for gpu in self.gpus})

    @property
    def usable_gpus(self) -> tuple[Gpu, ...]:
        gpus = self.gpus if self.torch else ()
        return tuple(gpu for gpu in gpus if not self.mismatch_codes(gpu) or self.has_only_ptx_for(gpu))

    @property
    def has_usable_gpu(self) -> bool:
        return bool(self.usable_gpus)

    @property
    def has_vendors_torch(self) -> bool:
        """NVIDIA's containers and Jetson have a torch of their own, which names no Triton and goes with a fork."""
        if self.torch is None or self.triton.torch_asks_for or self.host.windows:
            return False
        is_release = re.fullmatch(r"\d+\.\d+\.\d+(\+(cu\d+|cpu))?", self.torch.version)
        return not is_release or any(target.arch in JETSON_ARCHS for target in self.torch.targets)

    def mismatch_codes(self, gpu: Gpu) -> list[MismatchCode]:
        driver = self.nvml.driver
        return mismatch_codes(self.build.cuda, self.build.targets, gpu.arch, driver.cuda if driver else None)

    def has_only_ptx_for(self, gpu: Gpu) -> bool:
        """Whether all depends on the driver compiling torch's PTX, and the driver is new enough to."""
        driver, cuda = self.nvml.driver, self.build.cuda
        compiles = driver is not None and cuda is not None and driver.cuda >= cuda
        return compiles and bool(self.mismatch_codes(gpu)) and covers(self.build.targets, gpu.arch, cuda)

    def cure(self, name: str, *, is_outdated: bool = False) -> list[Step]:
        """The planner's steps for a package at fault. Empty: the tables know no cure."""
        if self.torch is None:
            return []
        names, is_useless = frozenset([name]), bool(self.gpus) and not (self.usable_gpus or self.torch.other_gpu)
        needs_torch = is_useless and choose_build(self.constraints) is not None
        return planned(Request(self.constraints, needs_torch, names, names if is_outdated else frozenset()), self.shell)
