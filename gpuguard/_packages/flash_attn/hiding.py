"""xformers calls flash-attn's compiled module directly, so it must not see a flash-attn that has none.

Without one it uses torch's own copy of the kernels. This module imports no torch.
"""

import contextlib
import importlib.util
import sys

from gpuguard._attention.supplied import ORIGIN
from gpuguard._core import imports
from gpuguard._core.patches import Patches
from gpuguard._core.policy import settings
from gpuguard._core.record import Diagnosis

from . import DIRECT_CALLERS, FLASH_2

without_kernels: dict[str, Diagnosis] = {}  # the interfaces that were imported although their kernels did not load

_hidden = contextlib.ExitStack()


def hide_stand_in(patches: Patches) -> None:
    spec = importlib.util.find_spec("flash_attn") if "flash_attn" in settings.provided else None
    if FLASH_2 in without_kernels or (spec and spec.origin == ORIGIN):
        _hidden.enter_context(imports.hidden("flash_attn"))


def show_stand_in(outcome: object, patches: Patches) -> None:
    _hidden.close()


def is_a_direct_caller_importing() -> bool:
    specs = (getattr(sys.modules.get(name), "__spec__", None) for name in DIRECT_CALLERS)
    return any(getattr(spec, "_initializing", False) for spec in specs)
