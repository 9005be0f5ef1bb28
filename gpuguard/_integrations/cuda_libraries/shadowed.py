"""torch's own CUDA libraries, loaded before LD_LIBRARY_PATH can put ones that do not fit in their place."""

import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from gpuguard._core import policy
from gpuguard._core.journal import logger
from gpuguard._core.ladder import Fault
from gpuguard._core.patches import Patches
from gpuguard._core.state import BoundedCache
from gpuguard._packages.profile import SITE

_examined: BoundedCache[Path, bool] = BoundedCache()


def load_torchs_own(patches: Patches) -> None:
    if sys.platform == "linux" and os.environ.get("LD_LIBRARY_PATH"):
        spec = importlib.util.find_spec("torch")
        if spec and spec.origin:
            _load_shadowed(Path(spec.origin).parent)


def load_remaining(torch: ModuleType, patches: Patches) -> None:
    """Where torch came before gpuguard, the parts of cuDNN are still to be loaded. So are NVRTC's builtins."""
    if sys.platform != "linux" or not getattr(torch, "__file__", None):
        return
    folder = Path(str(torch.__file__)).parent
    if os.environ.get("LD_LIBRARY_PATH"):
        _load_shadowed(folder)
    if (folder.parent / "nvidia" / "cu13").is_dir() and policy.allows("repair"):
        from gpuguard._machine.cuda_wheels import unreachable_nvrtc_builtins

        if builtins := unreachable_nvrtc_builtins(folder):
            from .preloading import preload

            preload(builtins, {})  # without a message: most jobs never compile through NVRTC, and are healthy
            logger.debug("[gpuguard] loaded %s, which NVRTC cannot find", builtins)


def _load_shadowed(torch: Path) -> None:
    from gpuguard._machine.cuda_wheels import find_shadowed, search_path

    if torch in _examined or not policy.is_guarded(SITE):
        return
    if found := find_shadowed(torch):
        from gpuguard._diagnosis.commands import this_shell
        from gpuguard._machine.gpus import read_driver

        from .advice import diagnose_shadowed
        from .preloading import REPAIR, is_loaded, preload

        # cuDNN's parts are opened on first use, which never comes without a driver.
        wanted = (each for each in found if not each.own.name.startswith("libcudnn_") or read_driver().driver)
        if shadowed := [each for each in wanted if not is_loaded(each.own.name)]:
            fault = Fault(diagnose_shadowed(shadowed, search_path(), this_shell()), SITE, "import torch", ImportError)
            fault.check_allowed("repair", how=REPAIR)
            for each in shadowed:
                preload(each.own, {other.own.name: other.own for other in shadowed})
            fault.record_repair(REPAIR)
    _examined.remember(torch, True)
