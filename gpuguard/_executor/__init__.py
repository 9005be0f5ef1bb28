"""Triton kernels as torch ops, with the launch grid as a batch dimension. docs/executor.md has the whole picture.

frontend/  a kernel and its arguments -> checked IR
scalars/   what each elementwise op computes, as torch functions
tracing/   IR -> a tape of torch calls; whatever follows from program ids alone is settled on the way
runtime/   the tape, its optimisation, and the plans that replay it

This module imports neither torch nor Triton: the rest loads at the first launch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .errors import NotExecutable

__all__ = ["NotExecutable", "eager", "launch", "prepare"]


def launch(kernel: Any, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Do what `kernel[grid](*args, **kwargs)` does, or raise NotExecutable before the first store."""
    _load()(kernel, grid, args, kwargs)


def prepare(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raise what `launch` would raise before it starts, without running anything."""
    from .wrappers import prepare_wrapped

    prepare_wrapped(kernel, args, kwargs)


@functools.cache
def _load() -> Callable[..., None]:
    from .._dynamo import untraced
    from .wrappers import launch_wrapped

    return untraced(launch_wrapped)


class eager:
    """A Triton kernel that runs as torch ops on its tensors' own device: `eager(kernel)[grid](*args)`.

    It needs no compiler, driver or GPU. A kernel that it cannot run raises GuardError before anything is written.
    """

    __module__ = "gpuguard"

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return functools.partial(self._launch, grid)

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> None:
        try:
            launch(self._kernel, grid, args, kwargs)
        except NotExecutable as refusal:
            from .._diagnosis.catalogue import describe
            from .._errors import GuardError

            raise GuardError(describe("kernel-not-executable", summary=str(refusal))) from refusal
