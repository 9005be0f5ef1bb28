"""`flex_attention` as Inductor's kernels compute it, in torch ops.

torch's own eager form applies `mask_mod` to every score, and ignores which blocks a BlockMask lists. The kernels visit
the listed blocks alone, and apply `mask_mod` only to the partial ones. Here each block of queries gathers the keys of
its own blocks, and the backward pass computes its scores again, so memory is linear in the length.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as upstream
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import checkpoint

from gpuguard._attention.chunked import FEWEST_ROWS, chunk_limits
from gpuguard._core.dynamo import untraced

from .flex_mods import Positions, apply_mod, with_slope


class _Recipe(NamedTuple):
    score_mod: Callable[..., Tensor]
    mask_mod: Callable[..., Tensor]
    score_buffers: int  # how many of the captured tensors are `score_mod`'s; the others are `mask_mod`'s
    scale: float
    block_width: int


class _Listed(NamedTuple):
    """The partial or the full blocks of a BlockMask."""

    counts: Tensor  # [batch, head, block of queries]
    indices: Tensor  # [batch, head, block of queries, slot]
    most: list[int]  # the largest count of each block of queries

    def slots(self, row: int) -> tuple[Tensor, Tensor]:
        """The block in each slot, and whether the slot is in use. One that is not repeats the first."""
        indices = self.indices[:, :, row, : self.most[row]]
        is_used = torch.arange(indices.shape[-1], device=indices.device) < self.counts[:, :, row, None]
        return torch.where(is_used, indices, indices[..., :1]), is_used


def _listed(counts: Tensor, indices: Tensor) -> _Listed:
    may_read = not (counts.is_cuda and torch.cuda.is_current_stream_capturing())
    most = counts.amax((0, 1)).clamp(1).tolist() if may_read else [indices.shape[-1]] * counts.shape[-1]
    return _Listed(counts, indices, [min(count, indices.shape[-1]) for count in most])


def flex_attention(*args: Any, **kwargs: Any) -> Any:
    """The operator's own arguments and results."""
    if torch._guards.detect_fake_mode(args[:3]):  # DDP's optimiser asks for the shapes
        return upstream.flex_attention_hop(*args, **kwargs)  # type: ignore[attr-defined, unused-ignore]
    return attend(*args, **kwargs)


@untraced
def flex_attention_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor | None,
    grad_lse: Tensor | None,
    score_mod: Callable[..., Tensor],
    joint: Callable[..., Any],
    block_mask: tuple[Any, ...],
    scale: float,
    kernel_options: dict[str, Any],
    score_mod_other_buffers: tuple[Any, ...] = (),
    mask_mod_other_buffers: tuple[Any, ...] = (),
) -> tuple[Any, ...]:
    """After a compiled forward pass. `out` and `lse` may cover more keys than these, as in ring attention."""
    inputs, base = (query, key, value), _base_of_statistics(kernel_options)
    leaves = [tensor.detach().to(lse.dtype).requires_grad_() for tensor in inputs]
    buffers = (score_mod_other_buffers, mask_mod_other_buffers)
    with torch.enable_grad():
        own_out, own_lse, *_ = attend(
            *leaves, with_slope(score_mod, joint), block_mask, scale, kernel_options, *buffers
        )
        share = ((own_lse - lse.masked_fill(lse.isneginf(), 0)) * base).exp()
        through_out = 0 if grad_out is None else ((own_out - out) * grad_out).sum(-1)
        through_lse = 0 if grad_lse is None else grad_lse / base
        gradients = torch.autograd.grad((share * (through_out + through_lse)).sum(), leaves, materialize_grads=True)
    laid_out = (torch.empty_like(tensor).copy_(gradient) for tensor, gradient in zip(inputs, gradients, strict=True))
    return *laid_out, (None,) * len(score_mod_other_buffers)


@untraced
def attend(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    with _disable_current_modes():  # to a mode this is one operator: selective checkpointing would keep the scores
        return _attend(*args, **kwargs)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: tuple[Any, ...],
    scale: float,
    kernel_options: dict[str, Any],
    score_mod_other_buffers: tuple[Any, ...] = (),
    mask_mod_other_buffers: tuple[Any, ...] = (),
) -> tuple[Tensor, ...]:
    if key.shape[0] not in (1, query.shape[0]):
        raise RuntimeError(f"Bq and Bkv must broadcast. Got Bq={query.shape[0]} and Bkv={key.shape[0]}")
    query, key, value = map(_as_autocast_gives, (query, key, value))
    first = next(index for index, item in enumerate(block_mask) if isinstance(item, Tensor))  # after the lengths
    partial, full, (height, width, mask_mod) = block_mask[first : first + 2], block_mask[first + 2 :], block_mask[-3:]
    kinds = [_listed(*partial), *([] if full[0] is None else [_listed(*full[:2])])]
    recipe = _Recipe(score_mod, mask_mod, len(score_mod_other_buffers), scale, min(width, key.shape[2]))
    wide = torch.promote_types(query.dtype, torch.float32)
    shared = (key.to(wide), value.to(wide), *score_mod_other_buffers, *mask_mod_other_buffers)

    results, start = [], 0
    for row, block in enumerate(query.split(height, 2)):
        slots = [tensor for kind in kinds for tensor in kind.slots(row)]
        scores_per_query = query.shape[0] * query.shape[1] * sum(kind.most[row] for kind in kinds) * recipe.block_width
        for chunk in block.split(max(FEWEST_ROWS, chunk_limits(query)[0] // max(scores_per_query, 1)), 2):
            of_chunk = functools.partial(_attend_chunk, recipe, start, slots)
            if torch.is_grad_enabled():
                results.append(checkpoint(of_chunk, chunk, *shared, use_reentrant=False, preserve_rng_state=False))
            else:
                results.append(of_chunk(chunk, *shared))
            start += chunk.shape[2]

    out, lse, largest = (torch.cat(parts, 2) for parts in zip(*results, strict=True))
    order = sorted(range(4), key=query.stride, reverse=True)  # the result is laid out as the query is
    out = out.permute(order).contiguous().permute([order.index(dimension) for dimension in range(4)])
    statistics = (lse, largest) if "OUTPUT_MAX" in kernel_options else (lse,)
    return out, *(each / _base_of_statistics(kernel_options) for each in statistics)


def _as_autocast_gives(tensor: Tensor) -> Tensor:
    """Later releases give the operator a rule for autocast."""
    has_rule = torch._C.DispatchKey.AutocastCUDA in torch.ops.higher_order.flex_attention.py_kernels
    if has_rule and torch.is_autocast_enabled(tensor.device.type) and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(tensor.device.type))
    return tensor


def _base_of_statistics(kernel_options: dict[str, Any]) -> float:
    """The operator's logarithms are to base 2, except where its caller expects FlashAttention's natural ones."""
    caller = upstream.flex_attention.__code__
    return 1 if kernel_options.get("BACKEND") == "FLASH" and "FLASH" in caller.co_consts else math.log(2)


@untraced
def _attend_chunk(
    recipe: _Recipe, start: int, slots: list[Tensor], query: Tensor, key: Tensor, value: Tensor, *buffers: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """`slots` are those of the partial blocks, and then those of the full ones."""
    batch, heads, rows, _ = query.shape
    columns, is_listed = _columns(slots, recipe.block_width, query, key.shape[2])
    keys, values = (_gathered(tensor, columns, is_listed, heads) for tensor in (key, value))
    positions, partial = Positions.of(query, start, columns), slots[0].shape[-1] * recipe.block_width
    with torch._C._DisableAutocast():
        in_partial = positions._replace(columns=columns[..., :partial])
        is_kept = apply_mod(recipe.mask_mod, None, in_partial, buffers[recipe.score_buffers :]).bool()
        is_kept = torch.nn.functional.pad(is_kept, (0, columns.shape[-1] - partial), value=True)
        is_visible = is_kept & is_listed[:, :, None]

        grouped = (query.to(keys.dtype) * recipe.scale).reshape(batch, keys.shape[1], -1, query.shape[-1])
        scores = (grouped @ keys.mT).view(batch, heads, rows, -1)
        scores = scores.where(is_visible, 0)  # where a score is hidden, `score_mod` may have no derivative
        scores = apply_mod(recipe.score_mod, scores, positions, buffers[: recipe.score_buffers])
        scores = scores.to(keys.dtype).where(is_visible, -math.inf)

        largest = scores.detach().amax(-1, keepdim=True)
        weights = (scores - largest.masked_fill(largest.isneginf(), 0)).exp()
        total = weights.sum(-1, keepdim=True)
        total = total.masked_fill(total == 0, 1)  # a query that sees no key gives zeros
        out = (weights.reshape(*grouped.shape[:3], -1) @ values).view(batch, heads, rows, -1) / total
    return out.to(query.dtype), (largest + total.log())[..., 0], largest[..., 0]


def _columns(slots: list[Tensor], block_width: int, query: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """The keys of the slots, and whether each counts: `[batch, head, key]`, of size 1 where the mask is shared."""
    blocks, is_used = torch.cat(slots[::2], -1), torch.cat(slots[1::2], -1)
    for dimension in (0, 1):
        if blocks.shape[dimension] not in (1, query.shape[dimension]):  # the kernels go round a mask of another size
            taken = torch.arange(query.shape[dimension], device=query.device) % blocks.shape[dimension]
            blocks, is_used = blocks.index_select(dimension, taken), is_used.index_select(dimension, taken)
    columns = blocks[..., None].long() * block_width + torch.arange(block_width, device=query.device)
    is_listed = is_used[..., None] & (columns >= 0) & (columns < length)
    return columns.clamp(0, length - 1).flatten(2), is_listed.flatten(2)


def _gathered(tensor: Tensor, columns: Tensor, is_listed: Tensor, query_heads: int) -> Tensor:
    """Heads that share their keys and their mask stay one head. What is not listed may hold NaN, and becomes zero."""
    batch, heads = tensor.shape[:2]
    taken_heads = heads if columns.shape[1] == 1 else query_heads
    head = torch.arange(taken_heads, device=tensor.device) // (taken_heads // heads)
    gathered = tensor[torch.arange(batch, device=tensor.device)[:, None, None], head[:, None], columns]
    return gathered.where(is_listed[..., None], 0)
