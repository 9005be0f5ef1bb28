"""Numbers as tensors."""

import functools
from collections.abc import Callable

import torch

from ..frontend.ir import FLOAT8, Op

Function = Callable[..., torch.Tensor]

INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def wrap(number: int, dtype: torch.dtype) -> int:
    """The value of this integer type that has the number's low bits."""
    if dtype is torch.bool:
        return bool(number)
    half = 1 << (8 * dtype.itemsize - 1)
    return (int(number) + half) % (2 * half) - half


def scalar(number: float, dtype: torch.dtype, device: torch.device | str = "cpu") -> torch.Tensor:
    """One value for all programs."""
    if dtype.is_floating_point and abs(number) > torch.finfo(dtype).max:  # torch.full would not round it
        return torch.full((1,), number, dtype=torch.float64, device=device).to(dtype)
    return torch.full((1,), number, dtype=dtype, device=device)


def shared_scalar(number: float, dtype: torch.dtype) -> torch.Tensor:
    """Like `scalar`, on the CPU, but the tensor must not be changed: making one is much of a small launch."""
    return _remembered_scalar(number, number or str(number), dtype)  # zero has two signs


@functools.lru_cache(maxsize=256)
def _remembered_scalar(number: float, _: object, dtype: torch.dtype) -> torch.Tensor:
    return scalar(number, dtype)


def uniform(number: float, dtype: torch.dtype, rank: int) -> torch.Tensor:
    """One value for all programs and all elements of a block."""
    return scalar(number, dtype).view((1,) * (rank + 1))


def constant_function(op: Op) -> Function | None:
    if op.name not in ("arith.constant", "ub.poison") or op.type.is_pointer:
        return None
    literal = op.attributes["value"] if op.name == "arith.constant" else 0
    dtype, rank = op.type.dtype, len(op.type.shape)
    if isinstance(literal, str):
        if not literal.startswith("0x"):
            return None
        bits = INTEGER_OF_SIZE[dtype.itemsize]
        value = uniform(wrap(int(literal, 16), bits), bits, rank).view(dtype)
    elif op.type.element in FLOAT8:
        value = uniform(literal, torch.float32, rank).to(FLOAT8[op.type.element]).view(dtype)
    else:
        value = uniform(literal if dtype.is_floating_point else wrap(literal, dtype), dtype, rank)
    return lambda: value
