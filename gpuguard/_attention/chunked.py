"""Attention as plain torch ops, a chunk of queries at a time. The backward pass recomputes each chunk's weights.

Tensors are `[..., position, feature]`. A query that sees no key gives zeros, as it does in the fused kernels.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import backends
from .band import Band, Region
from .first_order import final

FEWEST_ROWS = 32  # thinner matrix products are slow
# On the CPU, a chunk of scores should stay in the cache. Taller chunks would compute much that a band then hides.
SCORES_PER_CHUNK = 1 << 21
MAX_BANDED_ROWS = 128
# A GPU is limited by launches instead. A chunk of float32 scores takes 1/128 of its memory, and at most 256 MiB.
GPU_BYTES_PER_SCORE = 512
MAX_GPU_SCORES_PER_CHUNK = 1 << 26
MAX_GPU_BANDED_ROWS = 1024


class Recipe(NamedTuple):
    band: Band
    scale: float
    dropout: float = 0.0
    seed: int = 0
    softcap: float = 0.0
    slopes: Tensor | None = None  # `[..., position, 1]`
    slopes_from_first_key: bool = False


class Result(NamedTuple):
    """A forward pass over these keys, or over more of them, as in ring attention."""

    out: Tensor
    lse: Tensor  # each query's log-sum-exp, `[..., position, 1]`


class _Chunk(NamedTuple):
    rows: slice
    columns: slice
    query: Tensor  # scaled
    scores: Tensor
    kept: Tensor | None  # dropout's factors
    tanh: Tensor | None  # the soft cap's, which gives its derivative


def draw_seed(device: torch.device) -> Tensor:
    """From the device's own generator, which is the one that the real kernels use and checkpointing restores."""
    return torch.randint(1 << 62, (), device=device)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@functools.cache
def _gpu_memory(device: torch.device) -> int:
    memory: int = torch.cuda.get_device_properties(device).total_memory
    return memory


def chunk_limits(query: Tensor) -> tuple[int, int]:
    """The most scores, and the most rows under a band. Dropout needs the same chunks in both passes."""
    if not backends.is_on_gpu(query):
        return SCORES_PER_CHUNK, MAX_BANDED_ROWS
    return min(_gpu_memory(query.device) // GPU_BYTES_PER_SCORE, MAX_GPU_SCORES_PER_CHUNK), MAX_GPU_BANDED_ROWS


def _regions(query: Tensor, key: Tensor, band: Band) -> Iterator[Region]:
    whole = band.over(query.shape[-2], key.shape[-2]).trimmed()
    if not whole.columns:
        return
    max_scores, max_banded_rows = chunk_limits(query)
    width = min(len(whole.columns), whole.highest - whole.lowest + max_banded_rows)
    height = max(FEWEST_ROWS, max_scores // max(1, math.prod(query.shape[:-2]) * width))
    if whole.hides_earlier or whole.hides_later:
        height = min(height, max_banded_rows)
    for first in range(0, len(whole.rows), height):
        yield whole._replace(rows=whole.rows[first : first + height]).trimmed()


def _alibi_distances(region: Region, shift: int, scores: Tensor, *, from_first_key: bool) -> Tensor:
    keys = torch.arange(region.columns.start, region.columns.stop, device=scores.device, dtype=scores.dtype)
    if from_first_key:
        return -keys
    queries = torch.arange(region.rows.start, region.rows.stop, device=scores.device, dtype=scores.dtype) + shift
    return (queries[:, None] - keys).abs_()


def _chunks(query: Tensor, wide_key: Tensor, bias: Tensor | None, recipe: Recipe) -> Iterator[_Chunk]:
    generator = torch.Generator(query.device).manual_seed(recipe.seed) if recipe.dropout else None
    for region in _regions(query, wide_key, recipe.band):
        rows, columns = slice(region.rows.start, region.rows.stop), slice(region.columns.start, region.columns.stop)
        scaled = _wide(query[..., rows, :]) * recipe.scale
        scores = scaled @ wide_key[..., columns, :].mT
        tanh = None
        if recipe.softcap:
            tanh = scores.div_(recipe.softcap).tanh_()
            scores = tanh * recipe.softcap
        if recipe.slopes is not None:
            shift = wide_key.shape[-2] - query.shape[-2]
            distances = _alibi_distances(region, shift, scores, from_first_key=recipe.slopes_from_first_key)
            scores.addcmul_(recipe.slopes[..., rows, :], distances, value=-1)
        if bias is not None and bias.dtype == torch.bool:
            scores.masked_fill_(~bias[..., rows, columns], -math.inf)
        elif bias is not None:
            scores += bias[..., rows, columns]
        if region.hides_earlier or region.hides_later:
            scores.masked_fill_(region.hidden(scores.device), -math.inf)
        kept = None
        if generator is not None:
            kept = torch.empty_like(scores).bernoulli_(1 - recipe.dropout, generator=generator)
            kept /= (1 - recipe.dropout) or 1
        yield _Chunk(rows, columns, scaled, scores, kept, tanh)


def _softmax(scores: Tensor, *, may_see_nothing: bool) -> Tensor:
    weights = scores.softmax(-1)
    return weights.masked_fill_(scores.amax(-1, keepdim=True).isneginf(), 0) if may_see_nothing else weights


def forward(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, recipe: Recipe, lse: Tensor | None = None
) -> Tensor:
    """Return the output, and fill in `lse` if it is given. A bias is added; a boolean one says what is visible."""
    out = query.new_zeros(*query.shape[:-1], value.shape[-1])
    if lse is not None:
        lse.fill_(-math.inf)
    value = _wide(value).contiguous()
    with torch._C._DisableAutocast():
        for chunk in _chunks(query, _wide(key).contiguous(), bias, recipe):
            weights = _softmax(chunk.scores, may_see_nothing=bias is not None)
            if chunk.kept is not None:
                weights *= chunk.kept
            out[..., chunk.rows, :] = weights @ value[..., chunk.columns, :]
            if lse is not None:
                lse[..., chunk.rows, :] = chunk.scores.logsumexp(-1, keepdim=True)
    return out


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    recipe: Recipe,
    known: Result | None = None,
    *,
    for_bias: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return the gradients of the query, key, value and bias."""
    wide_key, wide_value = _wide(key).contiguous(), _wide(value).contiguous()
    grad_query, grad_key, grad_value = map(torch.zeros_like, (query, wide_key, wide_value))
    grad_bias = bias.new_zeros(bias.shape) if bias is not None and for_bias else None
    with torch._C._DisableAutocast():
        for rows, columns, scaled, scores, kept, tanh in _chunks(query, wide_key, bias, recipe):
            grad_out = _wide(grad[..., rows, :]).contiguous()
            grad_weights = grad_out @ wide_value[..., columns, :].mT
            if kept is not None:
                grad_weights *= kept
            if known is None:
                weights = _softmax(scores, may_see_nothing=bias is not None)
                grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
            else:
                lse = known.lse[..., rows, :]
                weights = scores.sub_(lse.masked_fill(lse.isneginf(), math.inf)).exp_()
                mean = (grad_out * known.out[..., rows, :]).sum(-1, keepdim=True)
                grad_scores = grad_weights.sub_(mean).mul_(weights)
            if kept is not None:
                weights *= kept
            if grad_bias is not None:
                grad_bias[..., rows, columns] = grad_scores
            if tanh is not None:
                grad_scores *= 1 - tanh.square_()
            grad_value[..., columns, :].add_(weights.mT @ grad_out)
            grad_key[..., columns, :].add_(grad_scores.mT @ scaled)
            grad_query[..., rows, :] = (grad_scores @ wide_key[..., columns, :]).mul_(recipe.scale)
    return grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype), grad_bias


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, recipe: Recipe, known: Result | None
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, bias)
        ctx.recipe, ctx.known = recipe, known
        return forward(query, key, value, bias, recipe) if known is None else known.out.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, bias = ctx.saved_tensors
        with torch.no_grad():
            found = backward(grad, query, key, value, bias, ctx.recipe, ctx.known, for_bias=ctx.needs_input_grad[3])
        return *final(found, grad, query, key, value, bias), None, None


def attend(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, recipe: Recipe, known: Result | None = None
) -> Tensor:
    """`forward`, under autograd."""
    out: Tensor = _Differentiable.apply(query, key, value, bias, recipe, known)
    return out
