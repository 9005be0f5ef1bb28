"""xformers from 0.0.36 without mslk, which has no attention at all."""

from __future__ import annotations

from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from gpuguard._core import policy
from gpuguard._core.dynamo import untraced
from gpuguard._core.patches import Patches

FMHA = "xformers.ops.fmha"


def supply_attention(ops: ModuleType, patches: Patches) -> None:
    if "memory_efficient_attention" in vars(ops):
        return
    from . import supplied

    modules = {FMHA: _module(FMHA, supplied.FMHA_NAMES, is_package=True)}
    for name, contents in supplied.SUBMODULES.items():
        modules[f"{FMHA}.{name}"] = _module(f"{FMHA}.{name}", contents)
        setattr(modules[FMHA], name, modules[f"{FMHA}.{name}"])
    for name, module in modules.items():
        patches.set_module(name, module)
    patches.add(ops, "fmha", modules[FMHA])
    patches.add(ops, "__getattr__", _supplier(ops.__name__, supplied.OPS_NAMES, vars(ops).get("__getattr__")))


def _supplier(module: str, names: dict[str, Any], otherwise: Callable[[str], Any] | None = None) -> Any:
    """A module's `__getattr__`. Where the mode allows no fallback the names stay missing, so `hasattr` says no."""
    from .supplied.functions import missing_attention

    def supply(name: str) -> Any:
        if name in names and policy.is_guarded("xformers"):
            if not policy.allows("fallback") and not policy.is_forced("xformers"):
                raise missing_attention().refusal(f"{policy.mode()} mode allows no stand-in for {module}.{name}")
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
