"""Rules for the ops that rearrange a block's elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..frontend.ir import Op
from ..runtime.tape import Dense, Node, Tape
from . import dense, pointers
from .frame import Frame
from .rules import rule
from .tiles import Tile
from .values import Affine, Box, Pointer, Split, Value, resized

Order = Sequence[int | None]  # for each new axis, the old one; None makes an axis of size 1


def _rearrange(tape: Tape, value: Value, order: Order) -> Value:
    """Transpose, add axes of size 1, and drop such axes."""
    if isinstance(value, Pointer):
        return value._replace(offset=_rearrange(tape, value.offset, order))  # type: ignore[arg-type]
    if isinstance(value, Affine):
        return _rearrange_affine(tape, value, order)
    if isinstance(value, Box):
        return Box({order.index(axis): span for axis, span in value.ranges.items()}, len(order))
    if isinstance(value, Split):
        head, tail = (_rearrange_dense(tape, part, order) for part in (value.head, value.tail))
        return value._replace(axis=order.index(value.axis), head=head, tail=tail)
    result = _rearrange_dense(tape, value, order)
    if isinstance(value, Node) and isinstance(value.origin, Tile) and isinstance(result, Node):
        result.origin = value.origin._replace(offsets=_rearrange_affine(tape, value.origin.offsets, order))
    return result


def _rearrange_affine(tape: Tape, value: Affine, order: Order) -> Affine:
    strides = tuple(0 if axis is None else value.strides[axis] for axis in order)
    sizes = tuple(1 if axis is None else value.sizes[axis] for axis in order)
    return Affine(_rearrange_dense(tape, value.base, order), strides, sizes)


def _rearrange_dense(tape: Tape, value: Dense, order: Order) -> Dense:
    shape = (value.shape[0], *(1 if axis is None else value.shape[axis + 1] for axis in order))
    kept = [axis + 1 for axis in order if axis is not None]
    if len(kept) == len(value.shape) - 1:
        value = dense.permute(tape, value, [0, *kept])
    return dense.reshape(tape, value, shape)


def _on_elements(tape: Tape, values: Sequence[Value], move: Callable[..., Dense]) -> Value:
    """Move elements with a function of Dense values, which for pointers are their offsets."""
    if not isinstance(values[0], Pointer):
        return move(*(dense.densify(tape, value) for value in values))
    buffers, offsets = pointers.unify(tape, values)
    return Pointer(buffers, move(*(dense.densify(tape, offset) for offset in offsets)))


@rule("tt.broadcast")
def _broadcast(frame: Frame, op: Op, value: Value) -> Value:
    return value  # a dimension of size 1 already stands for any size


@rule("tt.splat", "tt.unsplat")
def _splat(frame: Frame, op: Op, value: Value) -> Value:
    return _rearrange(frame.tape, value, [None] * len(op.type.shape))


@rule("tt.expand_dims")
def _expand_dims(frame: Frame, op: Op, value: Value) -> Value:
    axis = op.attributes["axis"]
    return _rearrange(frame.tape, value, [*range(axis), None, *range(axis, len(op.type.shape) - 1)])


@rule("tt.trans")
def _transpose(frame: Frame, op: Op, value: Value) -> Value:
    return _rearrange(frame.tape, value, op.attributes["order"])


@rule("tt.reshape")
def _reshape(frame: Frame, op: Op, value: Value) -> Value:
    tape, old, new = frame.tape, op.operand_types[0].shape, op.type.shape
    if [size for size in old if size > 1] == [size for size in new if size > 1]:
        axes = (axis for axis, size in enumerate(old) if size > 1)
        return _rearrange(tape, value, [next(axes) if size > 1 else None for size in new])
    return _on_elements(tape, [value], lambda x: dense.reshape(tape, dense.whole(tape, x, old), (x.shape[0], *new)))


@rule("tt.cat")
def _concatenate(frame: Frame, op: Op, *values: Value) -> Value:
    lengths = [kind.shape[0] for kind in op.operand_types]
    return _on_elements(
        frame.tape, values, lambda *parts: dense.concatenate(frame.tape, list(zip(parts, lengths, strict=True)), 1)
    )


@rule("tt.join")
def _join(frame: Frame, op: Op, *values: Value) -> Value:
    def stack(*parts: Dense) -> Dense:
        columns = [(dense.reshape(frame.tape, part, (*part.shape, 1)), 1) for part in parts]
        return dense.concatenate(frame.tape, columns, len(op.type.shape))

    return _on_elements(frame.tape, values, stack)


@rule("tt.split")
def _split(frame: Frame, op: Op, value: Value) -> list[Value]:
    tape, last = frame.tape, len(op.type.shape) + 1

    def column(index: int) -> Callable[[Dense], Dense]:
        return lambda x: dense.reshape(tape, dense.narrow(tape, x, last, index, index + 1), x.shape[:-1])

    return [_on_elements(tape, [value], column(index)) for index in range(2)]


@rule("tt.gather")
def _gather(frame: Frame, op: Op, source: Value, chosen: Value) -> Value:
    tape, dimension = frame.tape, op.attributes["axis"] + 1
    index = dense.densify(tape, chosen)

    def gather(x: Dense) -> Dense:
        shape = (max(x.shape[0], index.shape[0]), *op.type.shape)
        x = dense.expand(tape, x, resized(shape, dimension, op.operand_types[0].shape[dimension - 1]))
        return tape.apply(_pick, [x, index], dimension, shape, shape=shape, dtype=x.dtype)

    return _on_elements(tape, [source], gather)


def _pick(source: Tensor, index: Tensor, dimension: int, shape: tuple[int, ...]) -> Tensor:
    # An index outside the block gives an undefined element, which a kernel is free to ignore.
    return torch.gather(source, dimension, index.long().clamp(0, source.shape[dimension] - 1).expand(shape))
