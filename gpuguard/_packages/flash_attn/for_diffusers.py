"""diffusers' `flash` and `_flash_3` backends, where the package is absent."""

from types import ModuleType
from typing import Any, NoReturn

from gpuguard._core.ladder import Fault
from gpuguard._core.patches import Patches
from gpuguard._packages.diffusers.backends import serve

from .stand_ins import for_a_framework, why_missing


def patch(dispatch: ModuleType, patches: Patches) -> None:
    library, flash = for_a_framework(is_flash_3=False)
    functions = {
        "flash_attn_func": flash.flash_attn_func,
        "flash_attn_varlen_func": flash.flash_attn_varlen_func,
        "_wrapped_flash_attn_forward": _refuse_context_parallelism,
    }
    serve(dispatch, patches, library, functions, ("flash", "flash_varlen"))
    # Older releases of diffusers unpack a pair without asking for one, and newer ones take it.
    library, flash = for_a_framework(is_flash_3=True, always_returns_lse=True)
    functions = {"flash_attn_3_func": flash.flash_attn_func, "flash_attn_3_varlen_func": flash.flash_attn_varlen_func}
    serve(dispatch, patches, library, functions, ("_flash_3", "_flash_varlen_3"))


def _refuse_context_parallelism(*args: Any, **kwargs: Any) -> NoReturn:
    fault = Fault(why_missing(is_flash_3=False)(), "flash_attn", "diffusers' context parallelism")
    raise fault.refusal('it calls private functions of flash-attn; use the backend "native"')
