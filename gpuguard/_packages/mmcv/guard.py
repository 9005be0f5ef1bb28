"""Every module of `mmcv.ops` imports the compiled part, and only deformable attention has a torch version."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from gpuguard._core.ladder import Fault
from gpuguard._core.patches import Patches
from gpuguard._integrations.extensions import SITE
from gpuguard._integrations.hiding.handlers import is_caught

_HOW = "mmcv.ops is imported without its kernels: deformable attention runs in torch, and any other kernel raises"


class _Unloaded:
    def __init__(self, fault: Fault) -> None:
        self.fault = fault

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            raise self.fault.refusal(f"mmcv has no torch version of {name}")

        if name.startswith("__"):
            raise AttributeError(name)
        return refuse


def patch_loader(loader: ModuleType, patches: Patches) -> None:
    patches.wrap(loader, "load_ext", _guard_load)


def _guard_load(load: Callable[..., Any]) -> Callable[..., Any]:
    unloaded: list[_Unloaded] = []

    @functools.wraps(load)
    def load_ext(*args: Any, **kwargs: Any) -> Any:
        if unloaded:
            return unloaded[0]
        try:
            return load(*args, **kwargs)
        except ImportError as error:
            from gpuguard._recovery import find_fault

            # A program that tries the import has its own way round.
            if is_caught(error) or not (fault := find_fault(error, SITE, "import mmcv.ops")):
                raise
            fault.record_fallback(_HOW, error)
            unloaded.append(_Unloaded(fault))
            return unloaded[0]

    return load_ext


def patch_attention(attention: ModuleType, patches: Patches) -> None:
    from gpuguard._integrations.extensions import deformable

    compiled = attention.ext_module
    deformable.serve(attention, compiled, "mmcv", patches, compiled.fault if isinstance(compiled, _Unloaded) else None)
