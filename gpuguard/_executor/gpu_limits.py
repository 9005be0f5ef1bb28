"""The launches that a healthy GPU rejects. A fallback that ran them would hide a bug until the machine was repaired."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from .arguments import Arguments

_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_THREADS = 1024


def check_threads(options: Mapping[str, Any]) -> None:
    from triton.runtime.errors import OutOfResources

    if (threads := 32 * (options.get("num_warps") or 0)) > _MAX_THREADS:
        raise OutOfResources(threads, _MAX_THREADS, "threads")


def check_launch(grid: tuple[int, int, int], arguments: Arguments) -> None:
    if arguments.is_on_cpu and has_working_gpu():
        arguments.reject_cpu_tensors()
    x, y, z = grid
    if x * y * z > 0 and not (0 < x <= _MAX_GRID[0] and 0 < y <= _MAX_GRID[1] and 0 < z <= _MAX_GRID[2]):
        raise RuntimeError(f"Triton Error [CUDA]: invalid argument (the grid {grid} does not fit in {_MAX_GRID})")


@functools.cache
def has_working_gpu() -> bool:
    return torch.cuda.is_available()
