"""FlashInfer builds each kernel at its first use. vLLM takes it wherever it is, and then dies without nvcc."""

import os
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from gpuguard._core import policy
from gpuguard._core.ladder import Fault
from gpuguard._core.patches import Patches
from gpuguard._machine.inventory import read_text
from gpuguard._machine.nvcc import nvcc_in
from gpuguard._machine.packages import installed_version, package_folder
from gpuguard._machine.suspects import has_gpu

from ..profile import SITE
from . import PROFILE

_SAMPLER = "VLLM_USE_FLASHINFER_SAMPLER"


def supply_toolkit(patches: Patches) -> bool:
    """Return whether it can do without, or will find one."""
    from gpuguard._integrations.extensions.toolkit import supply_to

    return not (policy.is_guarded(SITE) and _must_build()) or supply_to(PROFILE.name)


def renew_build_files(core: ModuleType, patches: Patches) -> None:
    """Some releases write a kernel's build file only once, so one from a run without nvcc would fail for ever."""
    if isinstance(exists := vars(core.JitSpec).get("is_ninja_generated"), property):

        def is_usable(spec: Any) -> bool:
            return bool(exists.__get__(spec)) and not (policy.is_guarded(SITE) and _names_no_toolkit(spec.ninja_path))

        patches.set(core.JitSpec, "is_ninja_generated", property(is_usable))


def _names_no_toolkit(build_file: Path) -> bool:
    home = re.search(r"(?m)^cuda_home = (.+)$", read_text(build_file))
    return bool(home and not nvcc_in(Path(home[1])).exists())


def hide_from_vllm(patches: Patches) -> None:
    if "flashinfer" in sys.modules or _is_asked_for() or not policy.allows("fallback") or supply_toolkit(patches):
        return
    from gpuguard._diagnosis.checks import installed
    from gpuguard._diagnosis.checks.misfits import Misfit
    from gpuguard._machine.companions import Package

    package = Package(PROFILE.name, installed_version(PROFILE.name) or "")
    fault = Fault(installed.diagnose(Misfit("nvcc-missing", package, "")), SITE, "import vllm")
    patches.set_module("flashinfer", None)
    os.environ[_SAMPLER] = "0"  # later releases do not ask whether it is there
    fault.record_fallback("vLLM now finds FlashInfer absent, and samples with torch")


def _must_build() -> bool:
    """Its kernels may also have come prebuilt, or lie in its cache."""
    folder = package_folder("flashinfer")
    if folder is None or installed_version(PROFILE.prebuilt_in) or not has_gpu():
        return False
    cache = Path(os.environ.get("FLASHINFER_WORKSPACE_BASE") or os.path.expanduser("~"), ".cache", "flashinfer")
    return not any(any(place.rglob(pattern)) for place, pattern in ((folder, "*.so"), (cache, "sampling.so")))


def _is_asked_for() -> bool:
    settings = (value for name, value in os.environ.items() if name.startswith("VLLM_"))
    switches = (value for name, value in os.environ.items() if name.startswith("VLLM_USE_FLASHINFER"))
    return "1" in switches or any(
        each.upper().split("=")[-1].startswith("FLASHINFER") for each in (*settings, *sys.argv)
    )
