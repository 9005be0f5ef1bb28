"""Launches of the selftest's Triton kernels. Every output starts as NaN, so that an unwritten one shows."""

from typing import Any

import torch
import triton
from torch import Tensor

from gpuguard._diagnosis.checks.probe_values import compare

from . import kernels
from .results import Skip

_HALF_BYTES = 2


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor) -> Tensor:
        normed, scales = torch.full_like(rows, torch.nan), rows.new_full((len(rows),), torch.nan)
        width = rows.shape[1]
        kernels.norm_forward[(len(rows),)](rows, normed, scales, width, triton.next_power_of_2(width))
        context.save_for_backward(rows, scales)
        return normed

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> Tensor:
        rows, scales = context.saved_tensors
        gradient, width = torch.full_like(rows, torch.nan), rows.shape[1]
        block = triton.next_power_of_2(width)
        kernels.norm_backward[(len(rows),)](rows, scales, upstream.contiguous(), gradient, width, block)
        return gradient


def norm(rows: Tensor) -> Tensor:
    normed: Tensor = _Norm.apply(rows)
    return normed


def plain_norm(rows: Tensor) -> Tensor:
    """The 1 is no small epsilon, so that the gradient of the probes' loss, the result's square, is not nearly zero."""
    return rows / ((rows * rows).mean(1, keepdim=True) + 1).sqrt()


def softmax(rows: Tensor, kernel: Any = kernels.softmax_rows, into: Tensor | None = None) -> Tensor:
    weights = torch.full_like(rows, torch.nan) if into is None else into
    kernel[(len(rows),)](rows, weights, rows.shape[1])
    return weights


def product(
    left: Tensor,
    right: Tensor,
    kernel: Any = kernels.tiled_product,
    into: Tensor | None = None,
    *,
    tile: int = 64,
    step: int = 32,
    **options: int,
) -> Tensor:
    (height, depth), width = left.shape, right.shape[1]
    result = left.new_full((height, width), torch.nan) if into is None else into
    kernel[(height // tile, width // tile)](left, right, result, width, depth, tile, step, **options)
    return result


def trained_norm(device: str) -> None:
    compare(norm, plain_norm, [(8, 200)], device)


def too_many_stages(device: str) -> None:
    """From sm_80 on, a loop keeps a pair of tiles in shared memory for each stage, or for each but one."""
    tile, step = 128, 64
    stages = _shared_memory() // (2 * tile * step * _HALF_BYTES) + 2
    _compare_product(device, depth=16 * step, tile=tile, step=step, num_stages=stages, num_warps=8)


def too_large_blocks(device: str) -> None:
    """One operand's tile alone is larger than the card's shared memory, so no number of stages helps."""
    tile = 16
    step = triton.next_power_of_2(_shared_memory() // (tile * _HALF_BYTES) + 1)
    _compare_product(device, depth=step, tile=tile, step=step, num_stages=1, num_warps=16)


def _shared_memory() -> int:
    try:
        utilities = triton.runtime.driver.active.utils
    except Exception as error:
        raise Skip("Triton's driver does not start here: see `gpuguard doctor`") from error
    return int(utilities.get_device_properties(torch.cuda.current_device())["max_shared_mem"])


def _compare_product(device: str, depth: int, tile: int, **options: int) -> None:
    def launch(left: Tensor, right: Tensor) -> Tensor:
        return product(left, right, kernels.tiled_product, None, tile=tile, **options)

    compare(launch, torch.matmul, [(tile, depth), (depth, tile)], device, torch.float16, with_gradients=False)
