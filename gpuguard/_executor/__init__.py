"""Triton kernels as torch ops, with the launch grid as a batch dimension. docs/executor.md has the whole picture.

frontend/  a kernel and its arguments -> checked IR
scalars/   what each elementwise op computes, as torch functions
tracing/   IR -> a tape of torch calls; whatever follows from program ids alone is settled on the way
runtime/   the tape, its optimisation, and the plans that replay it

This module imports neither torch nor Triton: the rest loads at the first launch.
"""

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

from gpuguard._core.dynamo import untraced

from .errors import NotExecutable
from .kept_kernel import KeptKernel

__all__ = ["KeptKernel", "NotExecutable", "eager", "launch", "prepare"]


def launch(kernel: Any, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any], as_fallback: bool = False) -> Any:
    """Do what `kernel[grid](*args, **kwargs)` does, or raise NotExecutable before the first store.

    As a fallback it also rejects what a healthy GPU rejects. The caller keeps Dynamo out.
    """
    return _wrappers().launch_wrapped(kernel, grid, args, kwargs, as_fallback)


def prepare(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any], as_fallback: bool = False) -> None:
    """Raise what `launch` would raise before it starts, without running anything."""
    _wrappers().prepare_wrapped(kernel, None, args, kwargs, as_fallback)


@functools.cache
def _wrappers() -> ModuleType:
    return importlib.import_module(".wrappers", __name__)


class eager:
    """A Triton kernel that runs as torch ops on its tensors' own device: `eager(kernel)[grid](*args)`.

    It needs no compiler, driver or GPU. A kernel that it cannot run raises GuardError before anything is written.
    """

    __module__ = "gpuguard"

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return functools.partial(self._launch, grid)

    @untraced
    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return launch(self._kernel, grid, args, kwargs)
        except NotExecutable as refusal:
            from gpuguard._core.errors import GuardError
            from gpuguard._diagnosis.catalogue import describe

            raise GuardError(describe("kernel-not-executable", summary=str(refusal))) from refusal
