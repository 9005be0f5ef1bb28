"""One block of attention on SDPA's fused kernels. Tensors are `[batch, *heads, position, feature]`.

Each function returns the output, and the log-sum-exp if it is wanted, or else None: SDPA has only its quadratic math
kernel for these inputs.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import backends
from .band import Region
from .problem import Problem

LARGEST_MASK = 1 << 20  # elements; autograd keeps each mask that SDPA is given
TILE_ROWS = 256
LARGE_TILE_ROWS = 1024  # for a GPU, which launches limit, unless each head has a mask of its own
_ALIGNMENT = 16  # elements; SDPA copies a mask whose rows do not start at such multiples

_TAKES_GROUPED_HEADS = "enable_gqa" in str(torch.ops.aten.scaled_dot_product_attention.default._schema)


class _Options(NamedTuple):
    scale: float
    dropout: float
    with_lse: bool
    slopes: Tensor | None  # ALiBi's, `[batch or 1, head, 1, 1]`
    shift: int = 0  # the key that is at no distance from the first query


def attend(
    query: Tensor, key: Tensor, value: Tensor, slopes: Sequence[Tensor], problem: Problem, *, with_lse: bool
) -> list[Tensor] | None:
    """`slopes` holds this block's part of ALiBi's, if there are any."""
    # Fused kernels scale the scores after masking them, and divide by the share that dropout keeps.
    if problem.scale <= 0 or problem.dropout == 1 or not (query.numel() and value.numel()):
        return None
    if problem.softcap or (with_lse and problem.bias is not None):
        return None
    options, heads = _Options(problem.scale, problem.dropout, with_lse, None), query.shape[1:-2]
    if slopes:
        # A half-precision bias is exact enough only if each query has a key at no distance, which then outweighs
        # the far ones.
        has_near_keys = query.shape[-2] <= key.shape[-2]
        if not has_near_keys or problem.slopes_from_first_key or problem.bias is not None or len(heads) != 1:
            return None
        options = options._replace(slopes=slopes[0][: 1 if slopes[0].stride(0) == 0 else None, :, :1])
    if len(heads) != 1:
        query, key, value = query.flatten(1, -3), key.flatten(1, -3), value.flatten(1, -3)
    region = problem.band.over(query.shape[2], key.shape[2])
    with torch._C._DisableAutocast():
        if problem.bias is None:
            results = _trimmed(query, key, value, region, options)
        else:
            results = _with_bias(query, key, value, problem.bias, region, options)
    return results if results is None or len(heads) == 1 else [result.unflatten(1, heads) for result in results]


def _with_bias(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, region: Region, options: _Options
) -> list[Tensor] | None:
    if bias.dim() != 4 or bias.dtype != query.dtype:
        return None
    if not bias.requires_grad:  # SDPA copies a misaligned mask, as large as it is given
        bias = bias[tuple(slice(1 if stride == 0 else None) for stride in bias.stride()[:-1])]
    if region.hides_earlier or region.hides_later:
        size = len(region.rows) * len(region.columns) * math.prod(bias.shape[:2])
        if size > LARGEST_MASK or region.trimmed().rows != region.rows:
            return None
        bias = torch.where(region.hidden(query.device), -math.inf, bias)
    return _sdpa(query, key, value, bias, False, options)


def _trimmed(query: Tensor, key: Tensor, value: Tensor, whole: Region, options: _Options) -> list[Tensor] | None:
    """Fused kernels give NaN for a query that sees no key, so they get only the part that is visible."""
    if options.slopes is None and not (whole.hides_earlier or whole.hides_later):  # as in each step of decoding
        return _sdpa(query, key, value, None, False, options)
    region = whole.trimmed()
    if not (region.rows and region.columns):
        return None
    if region != whole:
        rows, columns = slice(region.rows.start, region.rows.stop), slice(region.columns.start, region.columns.stop)
        query, key, value = query[:, :, rows], key[:, :, columns], value[:, :, columns]
    shift = len(whole.columns) - len(whole.rows) + region.rows.start - region.columns.start
    results = _banded(query, key, value, region.from_origin(), options._replace(shift=shift))
    if results is None or region.rows == whole.rows:
        return results
    blind_rows = (0, 0, region.rows.start, whole.rows.stop - region.rows.stop)
    return [pad(result, blind_rows, value=fill) for result, fill in zip(results, (0, -math.inf), strict=False)]


def _banded(query: Tensor, key: Tensor, value: Tensor, region: Region, options: _Options) -> list[Tensor] | None:
    if not region.hides_earlier and options.slopes is None:
        if not region.hides_later or region.highest == 0:
            return _sdpa(query, key, value, None, region.hides_later, options)
        if region.highest <= len(region.rows):  # spare queries in front make it causal, for less work than a mask
            results = _sdpa(pad(query, (0, 0, region.highest, 0)), key, value, None, True, options)
            return results and [result[:, :, region.highest :] for result in results]
    return _tiled(query, key, value, region, options)


def _tiled(query: Tensor, key: Tensor, value: Tensor, region: Region, options: _Options) -> list[Tensor] | None:
    """Some rows at a time. Each tile's mask is a view of one strip, so what autograd keeps is linear in the length."""
    height = LARGE_TILE_ROWS if backends.is_on_gpu(query) and options.slopes is None else TILE_ROWS
    tiles = []
    for first in range(0, len(region.rows), height):
        tile = region._replace(rows=region.rows[first : first + height]).trimmed()
        start = tile.columns.start - tile.columns.start % _ALIGNMENT
        tiles.append(tile._replace(columns=range(start, tile.columns.stop)))
    if len(tiles) > 1 and key.shape[1] != query.shape[1]:  # once, or autograd would keep a copy for each tile
        key, value = _repeat_heads(key, query), _repeat_heads(value, query)
    lead = max(tile.rows.start - tile.columns.start for tile in tiles)
    width = lead + max(tile.columns.stop - tile.rows.start for tile in tiles)
    strip = _strip(query, region._replace(rows=tiles[0].rows, columns=range(-lead, width - lead)), options)
    pieces = []
    for tile, rows in zip(tiles, query.split(height, 2), strict=True):
        start, columns = lead - tile.rows.start + tile.columns.start, slice(tile.columns.start, tile.columns.stop)
        mask = strip[..., : len(tile.rows), start : start + len(tile.columns)]
        if (results := _sdpa(rows, key[:, :, columns], value[:, :, columns], mask, False, options)) is None:
            return None
        pieces.append(results)
    return pieces[0] if len(pieces) == 1 else [torch.cat(each, 2) for each in zip(*pieces, strict=True)]


def _strip(query: Tensor, region: Region, options: _Options) -> Tensor:
    """The mask of these scores, with ALiBi's bias, in rows that are padded to the alignment."""
    columns = range(region.columns.start, region.columns.stop + -len(region.columns) % _ALIGNMENT)
    hidden = region._replace(columns=columns).hidden(query.device)
    if options.slopes is None:
        return torch.where(hidden, -math.inf, query.new_zeros(()))
    keys = torch.arange(columns.start, columns.stop, device=query.device)
    distances = (torch.arange(len(region.rows), device=query.device)[:, None] + options.shift - keys).abs_()
    slopes = options.slopes.to(torch.promote_types(query.dtype, torch.float32))
    return (-slopes * distances).to(query.dtype).masked_fill_(hidden, -math.inf)


def _repeat_heads(tensor: Tensor, query: Tensor) -> Tensor:
    return tensor.unsqueeze(2).expand(-1, -1, query.shape[1] // tensor.shape[1], -1, -1).flatten(1, 2)


def _sdpa(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, options: _Options
) -> list[Tensor] | None:
    sdpa = torch.nn.functional.scaled_dot_product_attention
    rest = (mask, options.dropout, is_causal)
    if key.shape[1] != query.shape[1]:
        if mask is None and not is_causal:  # a group's heads can be more queries, and then no key is copied
            stacked = query.reshape(len(query), key.shape[1], -1, query.shape[3])
            results = _sdpa(stacked, key, value, None, False, options)
            return results and [result.reshape(*query.shape[:3], -1) for result in results]
        may_group = _TAKES_GROUPED_HEADS and not options.with_lse
        if may_group and backends.has_fused_kernel(query, key, value, *rest, enable_gqa=True):
            return [sdpa(query, key, value, *rest, scale=options.scale, enable_gqa=True)]
        key, value = _repeat_heads(key, query), _repeat_heads(value, query)
    if not backends.has_fused_kernel(query, key, value, *rest):
        return None
    if options.with_lse:
        return _with_lse(query, key, value, mask, is_causal, options.scale)
    return [sdpa(query, key, value, *rest, scale=options.scale)]


def _with_lse(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float
) -> list[Tensor] | None:
    """SDPA itself drops the log-sum-exp that its kernels return."""
    aten, backend = torch.ops.aten, backends.choose(query, key, value, mask, 0.0, is_causal)
    if not backends.is_on_gpu(query) and hasattr(aten, "_scaled_dot_product_flash_attention_for_cpu"):
        results = aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, 0.0, is_causal, attn_mask=mask, scale=scale
        )
    elif not backends.is_on_gpu(query) or query.shape[3] % 8 or value.shape[3] % 8:
        return None
    elif backend is backends.Backend.FLASH:
        results = aten._scaled_dot_product_flash_attention(query, key, value, 0.0, is_causal, scale=scale)
    elif backends.works(backends.Backend.EFFICIENT, query):  # it takes all that cuDNN does
        bias = None if mask is None else mask.expand(*query.shape[:3], -1)
        results = aten._scaled_dot_product_efficient_attention(
            query, key, value, bias, True, 0.0, is_causal, scale=scale
        )
    else:
        return None
    return [results[0], results[1].detach()[:, :, : query.shape[2], None]]
