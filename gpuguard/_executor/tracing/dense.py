"""Computing with Dense values, and turning the other forms into them."""

from collections.abc import Sequence
from types import BuiltinFunctionType

import torch
from torch import Tensor

from ..runtime.steps import Kind
from ..runtime.tape import Dense, Tape
from ..scalars.constants import Function, uniform, wrap
from ..scalars.conversions import Convert
from ..scalars.special import exp, exp2
from .values import Affine, Box, Pointer, Split, Value, common_shape, make_affine, resized, single


def pointwise(tape: Tape, function: Function, *operands: Dense, dtype: torch.dtype | None = None) -> Dense:
    """Apply an elementwise function. The result has the last operand's dtype, unless another is given."""
    takes_out = isinstance(function, BuiltinFunctionType | Convert) or function in (exp, exp2)
    kind = Kind.POINTWISE if takes_out else Kind.FRESH
    shape = common_shape(operand.shape for operand in operands)
    return tape.apply(function, operands, shape=shape, dtype=dtype or operands[-1].dtype, kind=kind, rowwise=True)


def convert(tape: Tape, value: Dense, dtype: torch.dtype) -> Dense:
    return value if value.dtype is dtype else pointwise(tape, Convert(dtype), value, dtype=dtype)


def add(tape: Tape, a: Dense, b: Dense) -> Dense:
    """Add integers."""
    if single(a) == 0:
        return b
    return a if single(b) == 0 else pointwise(tape, torch.add, a, b)


def like(value: Dense, number: int) -> Tensor:
    """A number to combine with the value."""
    return uniform(wrap(number, value.dtype), value.dtype, len(value.shape) - 1)


def select(tape: Tape, condition: Dense, a: Dense, b: Dense) -> Dense:
    if (decided := single(condition)) is not None:
        return a if decided else b
    return pointwise(tape, torch.where, condition, a, b)


def _reshaped(tape: Tape, function: Function, value: Dense, shape: tuple[int, ...]) -> Dense:
    if value.shape == shape:
        return value
    rowwise = value.shape[0] == shape[0]
    return tape.view(function, value, (-1, *shape[1:]) if rowwise else shape, shape=shape, rowwise=rowwise)


def reshape(tape: Tape, value: Dense, shape: Sequence[int]) -> Dense:
    return _reshaped(tape, torch.reshape, value, tuple(shape))


def expand(tape: Tape, value: Dense, shape: Sequence[int]) -> Dense:
    return _reshaped(tape, Tensor.expand, value, tuple(shape))


def bitcast(tape: Tape, value: Dense, dtype: torch.dtype) -> Dense:
    if value.dtype is dtype:
        return value
    return tape.view(Tensor.view, value, dtype, shape=value.shape, dtype=dtype, rowwise=True)


def whole(tape: Tape, value: Value, block: Sequence[int]) -> Dense:
    """The value with all of its block's elements, for an op that does not broadcast."""
    value = densify(tape, value)
    return expand(tape, value, (value.shape[0], *block))


def permute(tape: Tape, value: Dense, order: Sequence[int]) -> Dense:
    if sorted(order) == list(order):
        return value
    shape = [value.shape[dimension] for dimension in order]
    return tape.view(torch.permute, value, tuple(order), shape=shape, rowwise=order[0] == 0)


def narrow(tape: Tape, value: Dense, dimension: int, start: int, stop: int) -> Dense:
    if value.shape[dimension] in (1, stop - start):
        return value
    shape = resized(value.shape, dimension, stop - start)
    return tape.view(torch.narrow, value, dimension, start, stop - start, shape=shape, rowwise=dimension > 0)


def concatenate(tape: Tape, parts: Sequence[tuple[Dense, int]], dimension: int) -> Dense:
    """Join values, each with the length that it stands for along the dimension."""
    parts = [(value, length) for value, length in parts if length]
    if len(parts) == 1:
        return parts[0][0]
    shape = common_shape(value.shape for value, _ in parts)
    pieces = [expand(tape, value, resized(shape, dimension, length)) for value, length in parts]
    shape = resized(shape, dimension, sum(length for _, length in parts))
    return tape.apply(_concatenate, pieces, dimension, shape=shape, dtype=pieces[0].dtype, rowwise=dimension > 0)


def _concatenate(*arguments: Tensor | int) -> Tensor:
    *pieces, dimension = arguments
    return torch.cat(pieces, dimension)  # type: ignore[arg-type]


def indices(axis: int, size: int, rank: int) -> Tensor:
    return torch.arange(size, device="cpu").view(resized((1,) * (rank + 1), axis + 1, size))


def spread(tape: Tape, value: Affine, axes: Sequence[int]) -> Dense | Affine:
    """Move the strides along these axes into the base."""
    base, strides = value.base, list(value.strides)
    for axis in axes:
        if strides[axis]:
            base = add(tape, base, (indices(axis, value.sizes[axis], len(strides)) * strides[axis]).to(base.dtype))
            strides[axis] = 0
    return make_affine(base, strides, value.sizes)


def densify(tape: Tape, value: Value) -> Dense:
    if isinstance(value, Affine):
        return densify(tape, spread(tape, value, value.axes))
    if isinstance(value, Split):
        return concatenate(tape, [(value.head, value.cut), (value.tail, value.size - value.cut)], value.axis + 1)
    if isinstance(value, Box):
        return _box_as_mask(tape, value)
    assert not isinstance(value, Pointer)
    return value


def _box_as_mask(tape: Tape, box: Box) -> Dense:
    mask: Dense | None = None
    per_program = (-1,) + (1,) * box.rank
    for axis, (start, stop, size) in box.ranges.items():
        bounds = start.reshape(per_program), stop.reshape(per_program)
        inside = pointwise(tape, _between, indices(axis, size, box.rank), *bounds, dtype=torch.bool)
        mask = inside if mask is None else pointwise(tape, torch.bitwise_and, mask, inside)
    assert mask is not None
    return mask


def _between(index: Tensor, start: Tensor, stop: Tensor) -> Tensor:
    return (index >= start) & (index < stop)


def crop(tape: Tape, value: Value, axis: int, start: int, stop: int) -> Dense | Affine:
    """The part of a block between two indices along an axis."""
    if isinstance(value, Affine):
        base = narrow(tape, value.base, axis + 1, start, stop)
        base = add(tape, base, like(base, start * value.strides[axis]))
        return make_affine(base, value.strides, resized(value.sizes, axis, stop - start))
    if isinstance(value, Split) and value.axis == axis:
        if stop <= value.cut:
            return narrow(tape, value.head, axis + 1, start, stop)
        if start >= value.cut:
            return narrow(tape, value.tail, axis + 1, start - value.cut, stop - value.cut)
    return narrow(tape, densify(tape, value), axis + 1, start, stop)
