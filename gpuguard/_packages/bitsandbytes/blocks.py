"""Quantisation in blocks, each scaled by its largest magnitude: to 8 bits by a table, or to NF4 or FP4.

The functions that take addresses have the arguments of the native ones. A byte's first value is in its high half.
"""

import functools

import torch
from torch import Tensor

from gpuguard._core.ladder import CannotApply

from .memory import Address, at, pieces, scaled

_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_FP4 = tuple(sign * value / 12 for sign in (1, -1) for value in (0, 1 / 16, 8, 12, 4, 6, 2, 3))
_FP4_BY_MAGNITUDE = (0, 1, 6, 7, 4, 5, 2, 3)
_FP4_BOUNDS = (0.00260417, 0.0859375, 0.20833333, 0.29166667, 0.4166667, 0.583333, 0.8333333)
_NESTED_BLOCK = 256


@functools.cache
def _constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.float32, device=device)


def _table(kind: str, device: torch.device) -> Tensor:
    return _constant(_NF4 if kind == "nf4" else _FP4, device)


def in_blocks(values: Tensor, size: int) -> Tensor:
    missing = -len(values) % size
    return (torch.nn.functional.pad(values, (0, missing)) if missing else values).view(-1, size)


def nearest(values: Tensor, table: Tensor) -> Tensor:
    """The places in an ascending table. A block of zeros has been scaled to NaN, and takes the first."""
    return torch.bucketize(values.nan_to_num(-1), (table[:-1] + table[1:]) / 2, out_int32=True)


def quantize(
    table: Address,
    source: Address,
    scales: Address,
    target: Address,
    block: int,
    count: int,
    *,
    dtype: torch.dtype,
    kind: str | None,
) -> None:
    per_byte, whole = 2 if kind else 1, slice(0, count)
    values, largest = at(source, count, dtype), at(scales, scaled(whole, block).stop)
    out = at(target, scaled(whole, per_byte).stop, torch.uint8)
    for piece in pieces(count):
        blocks = in_blocks(values[piece].float(), block)
        largest[scaled(piece, block)] = blocks.abs().amax(1)
        unit = (blocks * largest[scaled(piece, block), None].reciprocal()).view(-1)
        if kind == "fp4":
            rank = torch.bucketize(unit.abs().nan_to_num_(), _constant(_FP4_BOUNDS, unit.device), out_int32=True)
            codes = _constant(_FP4_BY_MAGNITUDE, unit.device).index_select(0, rank) + 8 * (unit < 0)
        else:
            codes = nearest(unit, _table(kind, unit.device) if kind else at(table, 256))
        written = out[scaled(piece, per_byte)]
        written.copy_((codes[::2] * 16 + codes[1::2] if kind else codes)[: len(written)])


def dequantize(
    table: Address,
    source: Address,
    scales: Address,
    target: Address,
    block: int,
    count: int,
    *_: object,
    dtype: torch.dtype,
    kind: str | None,
) -> None:
    out = at(target, count, dtype)
    _expand(source, at(scales, -(count // -block)), _table(kind, out.device) if kind else at(table, 256), block, out)


def _expand(source: Address, scales: Tensor, table: Tensor, block: int, out: Tensor) -> Tensor:
    per_byte = 2 if len(table) == 16 else 1
    if per_byte == 2:  # one look-up then fetches both values of a byte
        table = torch.stack([table[:, None].expand(16, 16), table.expand(16, 16)], 2).view(-1).view(torch.int64)
    codes = at(source, -(len(out) // -per_byte), torch.uint8)
    for piece in pieces(len(out)):
        unit = table.index_select(0, codes[scaled(piece, per_byte)].int()).view(torch.float32)
        values = in_blocks(unit, block).mul_(scales[scaled(piece, block), None])
        out[piece] = values.view(-1)[: piece.stop - piece.start]
    return out


def times_vector(
    rows: int,
    _: int,
    inner: int,
    vector: Address,
    weight: Address,
    scales: Address,
    table: Address,
    target: Address,
    *rest: int,
    dtype: torch.dtype,
) -> None:
    """`rest` is three strides that follow from the sizes, the size of a block, and a stream."""
    if inner % 2:
        raise CannotApply("a 4-bit matrix whose rows end inside a byte")
    block, values = rest[3], at(vector, inner, dtype)
    wide = _expand(weight, at(scales, -(rows * inner // -block)), at(table, 16), block, values.new_empty(rows * inner))
    torch.mv(wide.view(rows, inner), values, out=at(target, rows, dtype))


def times_matrix(
    source: Address,
    weight: Address,
    scales: Address,
    scale_codes: Address,
    scale_table: Address,
    offset: Address,
    target: Address,
    bias: Address,
    *sizes: int,
    dtype: torch.dtype,
) -> None:
    """With `scale_codes`, the scales are themselves quantised."""
    batch, rows, inner, block, kind = sizes[:5]
    values, count = at(source, batch * inner, dtype).view(batch, inner), -(rows * inner // -block)
    if scale_codes:
        outer, largest = at(scales, -(count // -_NESTED_BLOCK)), values.new_empty(count, dtype=torch.float32)
        _expand(scale_codes, outer, at(scale_table, 256), _NESTED_BLOCK, largest).add_(at(offset, 1))
    else:
        largest = at(scales, count)
    table = _table("fp4" if kind == 1 else "nf4", values.device)
    wide = _expand(weight, largest, table, block, values.new_empty(rows * inner)).view(rows, inner)
    product = torch.nn.functional.linear(values, wide, at(bias, rows, dtype) if bias else None)
    at(target, batch * rows, dtype).copy_(product.view(-1))
