"""xformers whose attention does not even import: its libraries do not load, or from 0.0.36 it lacks mslk."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .. import _policy
from .._dynamo import untraced
from .patches import Patches

FMHA = "xformers.ops.fmha"
FLASH_LIBRARIES = ("xformers._C_flashattention", "xformers._C_flashattention3", "xformers.flash_attn_3._C")


def hide_unloadable(xformers: ModuleType, patches: Patches) -> None:
    """xformers does without these libraries where they are absent, but `xformers.ops` dies on one that is broken."""
    if getattr(xformers._cpp_lib, "_cpp_library_load_exception", None) is None or _policy.mode() != "fallback":
        return
    for name in FLASH_LIBRARIES:
        try:
            importlib.import_module(name)
        except ImportError:
            _install(name, None, patches)


def supply_attention(ops: ModuleType, patches: Patches) -> None:
    if "memory_efficient_attention" in vars(ops):
        return
    from .._fallbacks.attention import supplied

    modules = {FMHA: _module(FMHA, supplied.FMHA_NAMES, is_package=True)}
    for name, contents in supplied.SUBMODULES.items():
        modules[f"{FMHA}.{name}"] = _module(f"{FMHA}.{name}", contents)
        setattr(modules[FMHA], name, modules[f"{FMHA}.{name}"])
    for name, module in modules.items():
        _install(name, module, patches)
    patches.set(ops, "fmha", modules[FMHA])
    patches.set(ops, "__getattr__", _supplier(ops.__name__, supplied.OPS_NAMES, vars(ops).get("__getattr__")))


def _supplier(module: str, names: dict[str, Any], otherwise: Callable[[str], Any] | None = None) -> Any:
    """A module's `__getattr__`. Where the mode allows no fallback the names stay missing, so `hasattr` says no."""
    from .._fallbacks.attention.supplied.functions import missing_attention

    def supply(name: str) -> Any:
        if name in names and _policy.is_guarded("xformers"):
            if _policy.mode() != "fallback" and not _policy.is_forced("xformers"):
                raise missing_attention().refusal(f"{_policy.mode()} mode allows no stand-in for {module}.{name}")
            return names[name]
        if otherwise is None:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return otherwise(name)

    return untraced(supply)


def _module(name: str, contents: dict[str, Any], *, is_package: bool = False) -> ModuleType:
    module = ModuleType(name, "Supplied by gpuguard, because mslk is missing.")
    module.__spec__ = ModuleSpec(name, None, is_package=is_package)
    vars(module).update(__getattr__=_supplier(name, contents), __all__=[n for n in contents if n[0] != "_"])
    vars(module)["__dir__"] = lambda: [*vars(module), *contents]
    if is_package:
        module.__path__ = []
    return module


def _install(name: str, module: Any, patches: Patches) -> None:
    previous = sys.modules.get(name)
    sys.modules[name] = module

    def remove() -> None:
        if name in sys.modules and sys.modules[name] is module:
            del sys.modules[name]
            if previous is not None:
                sys.modules[name] = previous

    patches.on_undo(remove)
