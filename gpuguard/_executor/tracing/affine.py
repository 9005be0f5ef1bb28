"""Integer arithmetic that keeps offsets Affine and masks Boxes. Each function returns None where it cannot."""

import torch
from torch import Tensor

from ..runtime.tape import Dense, Tape
from ..scalars.constants import uniform, wrap
from . import dense
from .frame import Frame
from .values import Affine, Box, Pointer, Range, Split, Value, as_affine, collapsed, extremes, make_affine, single

_SAFE = 1 << 61  # below it, sums and differences of a few values fit 64 bits


def _linear(a: Value, b: Value) -> tuple[Affine, Affine] | None:
    """The values as Affine, if one is so already and none is anything but Dense."""
    if isinstance(a, Split | Box | Pointer) or isinstance(b, Split | Box | Pointer):
        return None
    return (as_affine(a), as_affine(b)) if isinstance(a, Affine) or isinstance(b, Affine) else None


def _combine(base: Dense, a: Affine, b: Affine, sign: int) -> Dense | Affine:
    strides = [wrap(x + sign * y, base.dtype) for x, y in zip(a.strides, b.strides, strict=True)]
    return make_affine(base, strides, list(map(max, a.sizes, b.sizes)))


def total(tape: Tape, a: Dense | Affine, b: Dense | Affine) -> Dense | Affine:
    a, b = as_affine(a), as_affine(b)
    return _combine(dense.add(tape, a.base, b.base), a, b, 1)


def scaled(tape: Tape, value: Dense | Affine, factor: int) -> Dense | Affine:
    base, strides, sizes = as_affine(value)
    base = dense.pointwise(tape, torch.mul, base, dense.like(base, factor))
    return make_affine(base, [wrap(stride * factor, base.dtype) for stride in strides], sizes)


def add(frame: Frame, a: Value, b: Value) -> Value | None:
    terms = _linear(a, b)
    return total(frame.tape, *terms) if terms else None


def subtract(frame: Frame, a: Value, b: Value) -> Value | None:
    if not (terms := _linear(a, b)):
        return None
    return _combine(dense.pointwise(frame.tape, torch.sub, terms[0].base, terms[1].base), *terms, -1)


def multiply(frame: Frame, a: Value, b: Value) -> Value | None:
    for value, other in ((a, b), (b, a)):
        if isinstance(value, Affine) and (factor := single(other)) is not None:
            return scaled(frame.tape, value, int(factor))
    return None


def shift_left(frame: Frame, a: Value, b: Value) -> Value | None:
    if isinstance(a, Affine) and (count := single(b)) is not None and 0 <= count < 64:
        return scaled(frame.tape, a, 1 << int(count))
    return None


def _exact(value: Affine, is_signed: bool = True) -> Tensor | None:
    """The base in 64 bits, if it is known and no element wraps (or, for an unsigned op, has its top bit set)."""
    if not isinstance(value.base, Tensor):
        return None
    (least, most), (below, above), limits = extremes(value.base), value.reach, torch.iinfo(value.dtype)
    floor = max(limits.min, -_SAFE) if is_signed else 0
    return value.base.long() if floor <= least + below and most + above <= min(limits.max, _SAFE) else None


def extend(value: Value, dtype: torch.dtype, is_signed: bool = True) -> Dense | Affine | None:
    if isinstance(value, Affine) and (base := _exact(value, is_signed)) is not None:
        return value._replace(base=base.to(dtype))
    return None


def truncate(tape: Tape, value: Value, dtype: torch.dtype) -> Value | None:
    if not isinstance(value, Affine) or dtype is torch.bool:
        return None
    strides = [wrap(stride, dtype) for stride in value.strides]
    return make_affine(dense.convert(tape, value.base, dtype), strides, value.sizes)


def _shared_quotient(frame: Frame, a: Value, b: Value) -> Tensor | None:
    """The quotient of each program's block, if all of its elements have the same."""
    divisor = single(b)
    if not isinstance(a, Affine) or not divisor or divisor < 0 or (base := _exact(a, is_signed=False)) is None:
        return None
    low, high = ((base + offset) // divisor for offset in a.reach)
    if torch.equal(low, high):
        return low.to(a.dtype)
    if base.numel() == len(base):
        frame.regroup_by(low != high)  # tiles that wrap round at the edge of a matrix
    return None


def divide(frame: Frame, a: Value, b: Value) -> Value | None:
    return _shared_quotient(frame, a, b)


def remainder(frame: Frame, a: Value, b: Value) -> Value | None:
    quotient = _shared_quotient(frame, a, b)
    return subtract(frame, a, quotient * b) if quotient is not None and isinstance(b, Tensor) else None


def less_than(a: Value, b: Value, or_equal: bool, is_signed: bool) -> Value | None:
    if not (terms := _linear(a, b)):
        return None
    left, right = (_exact(term, is_signed) for term in terms)
    if left is None or right is None or any(base.numel() > len(base) for base in (left, right)):
        return None
    excess = as_affine(_combine(left - right - int(or_equal), *terms, -1))  # the mask is `excess < 0`
    base, rank = excess.base, len(excess.strides)
    assert isinstance(base, Tensor)
    (least, most), (below, above) = extremes(base), excess.reach
    if most + above < 0 or least + below >= 0:
        return uniform(most + above < 0, torch.bool, rank)
    if len(excess.axes) != 1:
        return None
    (axis,) = excess.axes
    stride, size, base = excess.strides[axis], excess.sizes[axis], base.reshape(-1)
    if stride > 0:
        start, stop = base.new_zeros(1), -(base // stride)
    else:
        start, stop = base // -stride + 1, base.new_full((1,), size)
    return Box({axis: Range(collapsed(start.clamp(0, size)), collapsed(stop.clamp(0, size)), size)}, rank)


def conjoin(frame: Frame, a: Value, b: Value) -> Value | None:
    """`a & b`, for masks."""
    for mask, other in ((a, b), (b, a)):
        if not isinstance(other, Tensor) or other.dtype is not torch.bool:
            continue
        if other.numel() == 1:
            return mask if other else other
        if isinstance(mask, Box) and other.numel() == len(other):  # some programs are switched off
            axis, (start, stop, size) = next(iter(mask.ranges.items()))
            return Box({**mask.ranges, axis: Range(start, collapsed(stop * other.reshape(-1)), size)}, mask.rank)
    if not isinstance(a, Box) or not isinstance(b, Box):
        return None
    ranges = a.ranges | b.ranges
    for axis in a.ranges.keys() & b.ranges.keys():
        x, y = a.ranges[axis], b.ranges[axis]
        ranges[axis] = Range(collapsed(x.start.maximum(y.start)), collapsed(x.stop.minimum(y.stop)), x.size)
    return Box(ranges, a.rank)
