"""Rules for loads and stores. A mask that is a Box shrinks the access instead of being applied to it."""

import torch
from torch import Tensor

from ..frontend.ir import Op
from ..runtime.tape import Dense, Tape
from ..scalars.constants import uniform
from . import dense, overlaps, pointers, tiles
from .frame import Frame
from .overlaps import Use
from .rules import rule
from .values import Affine, Box, Pointer, Split, Value, as_affine, collapsed, single

_Spans = dict[int, tuple[int, int, int]]  # start, stop and size along each axis that a mask narrows


def _simplify(frame: Frame, mask: Value) -> tuple[_Spans, Dense | None] | None:
    """The box that all programs share, and what remains of the mask. None if nothing is accessed."""
    if isinstance(mask, Box):
        bounds = [bound for span in mask.ranges.values() for bound in span[:2]]
        if all(len(bound) == 1 for bound in bounds):
            spans = {axis: (int(start), int(stop), size) for axis, (start, stop, size) in sorted(mask.ranges.items())}
            if any(start >= stop for start, stop, _ in spans.values()):
                return None
            return {axis: span for axis, span in spans.items() if span[1] - span[0] < span[2]}, None
        frame.regroup_by(*bounds)
    mask = dense.densify(frame.tape, mask)
    decided = single(collapsed(mask)) if isinstance(mask, Tensor) else None
    if decided is None:
        return {}, mask
    return ({}, None) if decided else None


def _crop(tape: Tape, value: Value, spans: _Spans) -> Value:
    for axis, (start, stop, _) in reversed(spans.items()):  # a Split is along the last of them, if at all
        value = dense.crop(tape, value, axis, start, stop)
    return value


def _crop_offsets(tape: Tape, offsets: Affine, spans: _Spans) -> Affine:
    return as_affine(_crop(tape, offsets, spans))  # type: ignore[arg-type]


def _pad(tape: Tape, value: Dense, other: Value, spans: _Spans) -> Value:
    """Surround what was loaded with `other`."""
    remaining = dict(spans)
    for axis, (start, stop, size) in spans.items():
        del remaining[axis]
        outside = dense.densify(tape, _crop(tape, other, remaining))
        before, after = (dense.narrow(tape, outside, axis + 1, *part) for part in ((0, start), (stop, size)))
        if start == 0 and not remaining:
            return Split(axis, stop, size, value, after)
        value = dense.concatenate(tape, [(before, start), (value, stop - start), (after, size - stop)], axis + 1)
    return value


def accumulate(frame: Frame, op: Op, pointer: Pointer, value: Value, mask: Value | None) -> None:
    """An atomic addition whose result is not used."""
    tape = frame.tape
    for buffer, offsets, chosen in pointers.targets(tape, pointer, everywhere(op) if mask is None else mask):
        if simplified := _simplify(frame, chosen):
            spans, rest = simplified
            memory, offsets = tiles.Memory(buffer, op.type.dtype, op), _crop_offsets(tape, offsets, spans)
            overlaps.note(frame, Use.ADD, memory, offsets)
            added = dense.densify(tape, _crop(tape, value, spans))
            if rest is not None:  # the other lanes add nothing to the first element; -0.0 changes no number
                addresses = dense.densify(tape, offsets)
                if not memory.length:
                    memory.require(tape, as_affine(addresses), rest)
                    continue
                offsets = as_affine(dense.select(tape, rest, addresses, dense.like(addresses, 0)))
                added = dense.select(tape, rest, added, uniform(-0.0, added.dtype, len(op.type.shape)))
            sizes = [spans[axis][1] - spans[axis][0] if axis in spans else n for axis, n in enumerate(op.type.shape)]
            tiles.accumulate(tape, memory, offsets, dense.expand(tape, added, (len(frame), *sizes)))


def everywhere(op: Op) -> Tensor:
    """The mask of an access that has none."""
    return uniform(True, torch.bool, len(op.operand_types[0].shape))


@rule("tt.load", "tt.atomic_load")
def _load(frame: Frame, op: Op, pointer: Pointer, mask: Value | None = None, other: Value | None = None) -> Value:
    return load(frame, op, op.type.dtype, pointer, mask, other)


def load(
    frame: Frame, op: Op, dtype: torch.dtype, pointer: Pointer, mask: Value | None = None, other: Value | None = None
) -> Value:
    tape = frame.tape
    result = uniform(0, dtype, len(op.type.shape)) if other is None else other
    for buffer, offsets, chosen in pointers.targets(tape, pointer, everywhere(op) if mask is None else mask):
        if simplified := _simplify(frame, chosen):
            spans, rest = simplified
            memory, offsets = tiles.Memory(buffer, dtype, op), _crop_offsets(tape, offsets, spans)
            overlaps.note(frame, Use.READ, memory, offsets)
            value = tiles.read(tape, memory, offsets, rest)
            if rest is None:
                result = _pad(tape, value, result, spans)
            else:
                result = dense.select(tape, rest, value, dense.densify(tape, result))
    return result


@rule("tt.store", "tt.atomic_store")
def _store(frame: Frame, op: Op, pointer: Pointer, value: Value, mask: Value | None = None) -> None:
    tape, dtype = frame.tape, op.operand_types[1].dtype
    for buffer, offsets, chosen in pointers.targets(tape, pointer, everywhere(op) if mask is None else mask):
        if simplified := _simplify(frame, chosen):
            spans, rest = simplified
            memory, offsets = tiles.Memory(buffer, dtype, op), _crop_offsets(tape, offsets, spans)
            overlaps.note(frame, Use.WRITE, memory, offsets)
            tiles.write(tape, memory, offsets, dense.densify(tape, _crop(tape, value, spans)), rest)
