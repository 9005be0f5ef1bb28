"""Before 0.0.30 xformers sets the source of each kernel that it has just generated, which later Tritons forbid."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from gpuguard._core import policy
from gpuguard._core.containment import contained
from gpuguard._core.patches import Patches

from ..profile import SITE


def patch(vararg_kernel: ModuleType, patches: Patches) -> None:
    kernel_class = getattr(sys.modules.get("triton"), "JITFunction", None)
    generate = getattr(vararg_kernel, "unroll_varargs", None)
    code = getattr(getattr(generate, "__wrapped__", generate), "__code__", None)
    if code and "_unsafe_update_src" not in code.co_names and hasattr(kernel_class, "_unsafe_update_src"):
        patches.wrap(kernel_class, "__setattr__", lambda assign: _updating_src(assign, vars(vararg_kernel)))


def _updating_src(assign: Callable[[Any, str, Any], None], generator: dict[str, Any]) -> Callable[..., None]:
    def __setattr__(kernel: Any, name: str, value: Any) -> None:
        if name == "src" and sys._getframe(1).f_globals is generator and policy.is_guarded(SITE):
            with contained(SITE, "assigning a kernel's source"):
                from gpuguard._diagnosis.checks.installed import moved_api_fault

                fault = moved_api_fault("xformers", "JITFunction.src", AttributeError)
                fault.record_repair("repaired by setting the source through _unsafe_update_src")
                kernel._unsafe_update_src(value)  # nothing calls the kernel yet
                return
        assign(kernel, name, value)

    return __setattr__
