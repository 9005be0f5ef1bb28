"""A CUDA library that is installed as a wheel, but that the loader does not find when something asks for it by name."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from gpuguard._core.containment import contained
from gpuguard._core.parameters import Parameter
from gpuguard._core.patches import Patches
from gpuguard._packages.profile import SITE

if TYPE_CHECKING:
    from pathlib import Path

_T = TypeVar("_T")


def patch_ctypes(ctypes: ModuleType, patches: Patches) -> None:
    patches.wrap(ctypes.CDLL, "__init__", _guard_cdll)


def patch_extension_loader(machinery: ModuleType, patches: Patches) -> None:
    if sys.platform == "linux":  # Windows does not say which DLL is missing
        patches.wrap(machinery.ExtensionFileLoader, "create_module", _guard_create_module)


def _guard_cdll(load: Callable[..., None]) -> Callable[..., None]:
    library, flags = Parameter(load, "name", 1), Parameter(load, "mode", 2)

    @functools.wraps(load)
    def __init__(*args: Any, **kwargs: Any) -> None:
        try:
            return load(*args, **kwargs)
        except OSError as error:
            asker = str(sys._getframe(1).f_globals.get("__name__"))
            name, mode = library.value(args, kwargs), flags.value(args, kwargs) or 0
            # torch answers this error by loading its wheels itself.
            if asker == "torch" or mode & getattr(os, "RTLD_NOLOAD", 0) or not _may_be_cuda(error, name):
                raise
            _load_with_wheels(error, str(name), lambda: load(*args, **kwargs))

    return __init__


def _guard_create_module(create: Callable[..., Any]) -> Callable[..., Any]:
    module_spec = Parameter(create, "spec", 1)

    @functools.wraps(create)
    def create_module(*args: Any, **kwargs: Any) -> Any:
        try:
            return create(*args, **kwargs)
        except ImportError as error:
            spec = module_spec.value(args, kwargs)
            # The loader sets `path`. Without it the module's own code has run, and must not run twice.
            if error.path != spec.origin or not _may_be_cuda(error, spec.name):
                raise
            return _load_with_wheels(error, spec.name, lambda: create(*args, **kwargs))

    return create_module


def _load_with_wheels(error: OSError | ImportError, asked_for: str, load: Callable[[], _T]) -> _T:
    """Repeat a load that has failed, for as long as it lacks a library that a wheel has. A failed load runs no code."""
    from .preloading import REPAIR, supply

    supplied: list[Path] = []
    name = os.path.basename(asked_for)
    while True:
        fault = None
        with contained(SITE, f"finding a CUDA library for {name}"):
            fault = supply(_missing_library(error, asked_for), asked_for, error, supplied)
        if fault is None:
            raise error
        try:
            result = load()
        except (OSError, ImportError) as next_error:
            error = next_error
        else:
            fault.record_repair(REPAIR)
            return result


def _missing_library(error: Exception, asked_for: object) -> str:
    """On Linux the loader's message begins with the name of the library that it did not find."""
    return str(asked_for) if sys.platform == "win32" else str(error).partition(":")[0]


def _may_be_cuda(error: Exception, asked_for: object) -> bool:
    name = _missing_library(error, asked_for).removeprefix("lib")
    return name.startswith(("cu", "nv", "nccl", "npp")) and not name.startswith(("cuda.", "nvidia", "nvml", "nvcuda"))
