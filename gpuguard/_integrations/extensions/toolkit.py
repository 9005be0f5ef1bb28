"""The CUDA toolkit for a build at run time: the configured one, unless it does not fit and another does."""

import functools
import os
import sys
from pathlib import Path

from gpuguard._core import policy
from gpuguard._core.ladder import Fault
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._diagnosis.checks.nvcc import find_nvcc_faults, fitting_toolkit
from gpuguard._machine.companions import Package
from gpuguard._machine.nvcc import Nvcc, find_nvcc, installed_toolkits, nvcc_in, release_of
from gpuguard._toolchain.toolkit_home import home_for

from . import SITE


def better_home(home: str | None, builder: str, *, is_building: bool = True) -> str | None:
    """None: it stays as it is. A missing toolkit is then left to the builder's own error."""
    fault, other = _examine(home, builder, "TORCH_CUDA_ARCH_LIST" in os.environ)
    if fault and other:
        how = f"repaired by building with {other.path}, of CUDA {other.cuda}"
        fault.check_allowed("repair", how=how)
        chosen = str(home_for(Path(other.path)))
        fault.record_repair(how)
        return chosen
    if fault and is_building and fault.diagnosis.code != "nvcc-missing":
        if not policy.allows("fallback"):
            raise fault.refusal("no toolkit here fits")
        fault.warn("went on with it, since no toolkit here fits. What it builds can misread CUDA's structures")
    return None


def supply_to(builder: str) -> bool:
    """For a package that looks for nvcc itself, before its import. Return whether it will find one."""
    nvcc = found[0] if (found := find_nvcc()) else None
    if home := policy.allows("repair") and better_home(
        str(nvcc.parent.parent) if nvcc else None, builder, is_building=False
    ):
        os.environ["CUDA_HOME"] = home
        if cpp_extension := sys.modules.get("torch.utils.cpp_extension"):
            vars(cpp_extension)["CUDA_HOME"] = home
    return bool(home or (nvcc and nvcc.exists()))


@functools.cache
def _examine(home: str | None, builder: str, names_its_cards: bool) -> tuple[Fault | None, Nvcc | None]:
    machine = MachineInfo()
    if not (machine.torch and machine.torch.cuda) or "PYTORCH_NVCC" in os.environ:
        return None, None
    variable = next((name for name in ("CUDA_HOME", "CUDA_PATH") if home and os.environ.get(name) == home), "")
    nvcc = Nvcc(nvcc_in(Path(home)), release_of(nvcc_in(Path(home))), variable) if home else None
    gpus, builders = () if names_its_cards else machine.usable_gpus, [Package(builder, "")]
    if nvcc and fitting_toolkit([nvcc], machine.torch, gpus):
        return None, None
    toolkits = installed_toolkits()
    diagnosis = next(find_nvcc_faults(builders, nvcc, toolkits, machine.torch, gpus, machine.shell), None)
    fault = Fault(diagnosis, SITE, "a build of CUDA code") if diagnosis else None
    return fault, fitting_toolkit(toolkits, machine.torch, gpus)
