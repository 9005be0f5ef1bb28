"""The kernels of bitsandbytes' 8-bit layers, with the arguments of the native ones."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .memory import Address, at

_EXACT_TERMS = 1024  # float32 holds a sum of this many products of bytes exactly
_VALUES_AT_ONCE = 1 << 22


def _matrix(address: Address, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    return at(address, rows * columns, dtype).view(rows, columns)


def _some_rows(rows: int, columns: int) -> Iterator[slice]:
    step = max(_VALUES_AT_ONCE // max(columns, 1), 1)
    return (slice(start, start + step) for start in range(0, rows, step))


def _without_outliers(values: Tensor, threshold: float) -> Tensor:
    return torch.where(values.abs() < threshold, values, 0).float() if threshold else values.float()


def row_maxima(source: Address, target: Address, threshold: float, rows: int, columns: int, *_: object) -> None:
    values, out = _matrix(source, rows, columns, torch.float16), at(target, rows)
    for some in _some_rows(rows, columns):
        out[some] = _without_outliers(values[some], threshold).abs().amax(1)


def quantize_rows(
    source: Address, target: Address, scales: Address, threshold: float, rows: int, columns: int, *_: object
) -> None:
    row_maxima(source, scales, threshold, rows, columns)
    values, out = _matrix(source, rows, columns, torch.float16), _matrix(target, rows, columns, torch.int8)
    factors = 127 / at(scales, rows)
    for some in _some_rows(rows, columns):
        out[some] = (_without_outliers(values[some], threshold) * factors[some, None]).nan_to_num_().round_()


def product(
    _: Address, inner: int, batch: int, rows: int, weight: Address, source: Address, target: Address, *rest: object
) -> int:
    """The result is the status. Unlike torch's own product of bytes, this takes any sizes and any card."""
    weights, values = _matrix(weight, rows, inner, torch.int8), _matrix(source, batch, inner, torch.int8)
    out = _matrix(target, batch, rows, torch.int32).zero_()
    for some, others in zip(values.split(_EXACT_TERMS, 1), weights.split(_EXACT_TERMS, 1), strict=True):
        out += (some.float() @ others.float().T).int()
    return 0


def dequantize_product(
    source: Address,
    row_scales: Address,
    column_scales: Address,
    target: Address,
    bias: Address,
    rows: int,
    columns: int,
    *_: object,
) -> None:
    sums, out = _matrix(source, rows, columns, torch.int32), _matrix(target, rows, columns, torch.float16)
    by_row, by_column = at(row_scales, rows), at(column_scales, columns) / 127**2
    for some in _some_rows(rows, columns):
        values = sums[some] * by_row[some, None] * by_column
        out[some] = values + at(bias, columns, torch.float16) if bias else values
