"""Bringing the values that a trace computed on the host to the device."""

import torch
from torch import Tensor

from ..scalars.constants import INTEGER_OF_SIZE
from .steps import Options


def upload(value: Tensor, options: Options) -> Tensor:
    if options.is_capturing:
        return rebuild(value, options.device)
    return value.to(options.device, non_blocking=True)


def rebuild(value: Tensor, device: torch.device) -> Tensor:
    """Make the value with kernels that carry its numbers in their own arguments.

    A CUDA graph would repeat a copy from host memory that has long been freed.
    """
    bits = INTEGER_OF_SIZE[value.element_size()]
    numbers = value.reshape(-1).view(bits).long()
    first, gaps = int(numbers[0]), numbers.diff().unique().tolist()
    result = torch.full(numbers.shape, first, dtype=torch.int64, device=device)
    if len(gaps) > 1:
        torch._foreach_add_(result.split(1), (numbers - first).tolist())
    elif any(gaps):
        result.add_(torch.arange(len(numbers), device=device), alpha=gaps[0])
    return result.to(bits).view(value.dtype).view(value.shape)
