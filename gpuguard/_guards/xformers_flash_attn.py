"""xformers prefers an installed flash-attn to torch's copy, and from 0.0.30 dies on import if that one does not fit."""

from __future__ import annotations

import importlib.util
import re
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from .. import _policy
from .._ladder import Fault
from .patches import Patches

PACKAGE = "flash_attn"
IMPORTERS = ("xformers.ops.fmha.flash", "mslk.attention.fmha.flash")

_REJECTED = re.compile(r"Requires Flash-Attention version")


def patch(xformers: ModuleType, patches: Patches) -> None:
    if PACKAGE in sys.modules or importlib.util.find_spec(PACKAGE):
        finder = _Finder()
        sys.meta_path.insert(0, finder)
        patches.on_undo(finder.leave)


class _Finder:
    def leave(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in IMPORTERS else None
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        """The module looks for flash-attn before it registers anything, so it can start again."""
        try:
            super().exec_module(module)
        except ImportError as error:
            if not (_policy.is_guarded("xformers") and (_REJECTED.search(str(error)) or PACKAGE in str(error))):
                raise
            _fault(error).repair("repaired by hiding flash-attn from xformers, which uses torch's own copy", error)
            self._exec_without_package(module)

    def _exec_without_package(self, module: ModuleType) -> None:
        modules: dict[str, Any] = sys.modules
        imported, modules[PACKAGE] = modules.get(PACKAGE), None
        try:
            super().exec_module(module)
        finally:
            del modules[PACKAGE]
            if imported is not None:
                modules[PACKAGE] = imported


def _fault(error: ImportError) -> Fault:
    from .attention_faults import describe

    if _REJECTED.search(str(error)):
        diagnosis = describe("xformers-dependency", "xformers rejects the installed flash-attn.", error=str(error))
    else:
        diagnosis = describe("extension-abi-mismatch", "The installed flash-attn does not load.", error=str(error))
    return Fault(diagnosis, "xformers", "import xformers.ops", ImportError)
