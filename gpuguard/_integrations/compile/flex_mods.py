"""`score_mod` and `mask_mod` are written for one score. This applies them to a chunk of scores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Positions(NamedTuple):
    batches: Tensor
    heads: Tensor
    rows: Tensor
    columns: Tensor  # [batch, head, key], of size 1 where they are shared

    @classmethod
    def of(cls, query: Tensor, first_row: int, columns: Tensor) -> Positions:
        batches, heads, rows = (torch.arange(size, device=query.device) for size in query.shape[:3])
        return cls(batches, heads, rows + first_row, columns)


def apply_mod(mod: Callable[..., Tensor], scores: Tensor | None, at: Positions, buffers: Sequence[Any]) -> Tensor:
    """Return `[batch, head, query, key]`. A `mask_mod` is given no scores."""

    def of_one_score(score: Tensor | None, *position: Tensor) -> Tensor:
        return mod(*position, *buffers) if score is None else mod(score, *position, *buffers)

    score = None if scores is None else 0
    batch, head = (0 if size > 1 else None for size in at.columns.shape[:2])
    mapped = torch.vmap(of_one_score, (score, None, None, None, 0))
    mapped = torch.vmap(mapped, (score, None, None, 0, None))
    mapped = torch.vmap(mapped, (score, None, 0, None, head))
    mapped = torch.vmap(mapped, (score, 0, None, None, batch))
    position = (each.int() for each in at._replace(columns=at.columns.squeeze((0, 1))))  # as in the kernels
    with _IndexingAsInKernels():
        result: Tensor = mapped(scores, *position)
    return result


def with_slope(score_mod: Callable[..., Tensor], joint: Callable[..., Any]) -> Callable[..., Tensor]:
    """A traced `score_mod` has lost its `detach` calls and custom derivatives. AOTAutograd's joint graph has them."""

    def mod(score: Tensor, *others: Any) -> Tensor:
        fixed, position, buffers = score.detach(), others[:4], others[4:]
        slope = joint(fixed, *position, torch.ones_like(fixed), *buffers)[0]
        return score_mod(fixed, *others) + (score - fixed) * (0 if slope is None else slope)

    return mod


class _IndexingAsInKernels(TorchFunctionMode):
    """`table[q - k]` gathers, where torch would ask for the index's one value.

    The kernels check no bounds, and programs rely on that where the score is then hidden. So indices are clamped.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.index.Tensor:  # as AOTAutograd has traced it
            func, args = Tensor.__getitem__, (args[0], tuple(slice(None) if each is None else each for each in args[1]))
        if func is Tensor.__getitem__:
            table, indices = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(index, Tensor) for index in indices) and all(map(_is_simple, indices)):
                bounded = [_bounded(index, size, table) for index, size in zip(indices, table.shape, strict=False)]
                return torch.ops.aten.index(table, bounded)
        return func(*args, **kwargs or {})


def _is_simple(index: object) -> bool:
    return index.dtype != torch.bool if isinstance(index, Tensor) else type(index) is int or index == slice(None)


def _bounded(index: Tensor | int | slice, size: int, table: Tensor) -> Tensor | None:
    if isinstance(index, Tensor):
        return index.long().clamp(-size, size - 1)
    return None if isinstance(index, slice) else torch.full((), index, device=table.device)
