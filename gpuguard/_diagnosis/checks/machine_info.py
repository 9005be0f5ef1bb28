"""The facts that the doctor's rules read."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpuguard._compat.install import InstallConstraints
from gpuguard._core.fixes import Step
from gpuguard._core.record import Diagnosis
from gpuguard._diagnosis.commands import Shell, this_shell
from gpuguard._machine.binaries import is_damaged
from gpuguard._machine.constraints import read_constraints
from gpuguard._machine.distributions import TritonPackage, read_triton_package
from gpuguard._machine.driver import driver_fault
from gpuguard._machine.gpus import Gpu, NvmlInfo, read_nvml, visible_gpus
from gpuguard._machine.host import Host, read_host
from gpuguard._machine.libraries import Libraries, read_libraries
from gpuguard._machine.packages import package_folder
from gpuguard._machine.ptxas import Ptxas, other_assemblers
from gpuguard._machine.torch_build import TorchBuild, read_build

from .routes import choose_route
from .toolchain import check_toolchain, read_toolchains
from .torch_cuda import TorchOnGpus
from .torch_fixes import JETSON_ARCHS

_TORCH_LIBRARIES = ("_C.*.so", "_C.*.pyd", "lib/lib*.so", "lib/c10*.dll", "lib/torch*.dll")


@dataclass(frozen=True)
class PtxasStatus:
    """How Triton's kernels reach one kind of card."""

    arch: int
    ptxas: Ptxas | None
    variable: str  # the one that this Triton reads for its ptxas
    fault: Diagnosis | None = None
    is_repairable: bool = False


@dataclass(frozen=True)
class MachineInfo:
    nvml: NvmlInfo
    gpus: tuple[Gpu, ...]  # the visible ones
    driver_fault: str | None
    torch: TorchBuild | None
    torch_folder: Path | None
    torch_damage: Path | None
    triton: TritonPackage
    ptxas_statuses: tuple[PtxasStatus, ...]
    host: Host
    libraries: Libraries
    constraints: InstallConstraints
    shell: Shell
    packages: Mapping[str, Any] = field(default_factory=dict, hash=False)  # what each integration read, by site

    @property
    def torch_on_gpus(self) -> TorchOnGpus | None:
        if self.torch is None:
            return None
        return TorchOnGpus(self.torch, self.nvml, self.gpus, self.constraints, self.shell, self.driver_fault)

    @property
    def usable_gpus(self) -> tuple[Gpu, ...]:
        return self.torch_on_gpus.usable if self.torch_on_gpus else ()

    def cure(self, name: str, *, is_outdated: bool = False) -> list[Step]:
        return self.torch_on_gpus.cure(name, is_outdated=is_outdated) if self.torch_on_gpus else []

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


def read_machine() -> MachineInfo:
    folder, gpus, triton = package_folder("torch"), visible_gpus(), read_triton_package()
    torch = read_build(folder) if folder else None
    archs = sorted({gpu.arch for gpu in gpus})
    return MachineInfo(
        nvml=read_nvml(),
        gpus=gpus,
        driver_fault=driver_fault(read_nvml()),
        torch=torch,
        torch_folder=folder,
        torch_damage=_first_damaged(folder) if folder else None,
        triton=triton,
        ptxas_statuses=_read_ptxas_statuses(archs, triton.version) if triton.version else (),
        host=read_host(),
        libraries=read_libraries(folder),
        constraints=read_constraints(torch, archs),
        shell=this_shell(),
    )


def _first_damaged(torch: Path) -> Path | None:
    libraries = [path for pattern in _TORCH_LIBRARIES for path in torch.glob(pattern)]
    return next(filter(is_damaged, libraries), None) if libraries else torch / "_C"


def _read_ptxas_statuses(archs: list[int], triton_version: str) -> tuple[PtxasStatus, ...]:
    statuses = []
    for chain in read_toolchains(archs, triton_version):
        fault = check_toolchain(chain)
        is_repairable = fault is not None and choose_route(chain, other_assemblers()) is not None
        statuses.append(PtxasStatus(chain.arch, chain.ptxas, chain.triton.ptxas_variable, fault, is_repairable))
    return tuple(statuses)
