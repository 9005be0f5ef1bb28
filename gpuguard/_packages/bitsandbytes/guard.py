"""Before 0.45.1 bitsandbytes takes two functions from `triton.ops`. To everything else that module stays absent."""

import sys
from types import ModuleType

from gpuguard._core import policy
from gpuguard._core.imports import FailedImport
from gpuguard._core.patches import Patches

from ..profile import SITE

_PERF_MODEL = "triton.ops.matmul_perf_model"
_REPAIR = "repaired by supplying its two autotuning functions"


def supply_perf_model(failure: FailedImport, patches: Patches) -> ModuleType | None:
    error = failure.error
    if not isinstance(error, ModuleNotFoundError) or error.name != "triton.ops" or not policy.is_guarded(SITE):
        return None
    from gpuguard._diagnosis.checks.installed import moved_api_fault

    from . import perf_model

    fault = moved_api_fault("bitsandbytes", "triton.ops", ImportError)
    fault.check_allowed("repair", error, _REPAIR)
    sys.modules[_PERF_MODEL] = perf_model
    try:
        module = failure.run_again()
    finally:
        sys.modules.pop(_PERF_MODEL, None)
    if module:
        fault.record_repair(_REPAIR)
    return module
