"""A pointer's offset: which buffer it leads into, as after `a_ptr if condition else b_ptr`, and how far.

An offset counts elements. The bytes by which a pointer is misaligned are kept in its top bits: that puts it outside
every buffer, as using it is an error on a GPU too, but a cast back to bytes or to an integer loses nothing.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..runtime.steps import ANY_REGION
from ..runtime.tape import Dense, Tape
from ..scalars.constants import uniform, wrap
from . import dense
from .values import BUFFER_SPACING, Affine, Buffer, Pointer, Value, as_affine, collapsed, make_affine

_MOST_BUFFERS = (1 << 61) // BUFFER_SPACING  # the three bits above are for misalignment


def _choice(offset: Tensor) -> Tensor:
    return (offset + BUFFER_SPACING // 2) // BUFFER_SPACING % _MOST_BUFFERS


def _moved(tape: Tape, offset: Dense | Affine, distance: Dense) -> Dense | Affine:
    base, strides, sizes = as_affine(offset)
    return make_affine(dense.add(tape, base, distance), strides, sizes)


def _choices(tape: Tape, pointer: Pointer) -> Dense:
    choices = dense.pointwise(tape, _choice, as_affine(pointer.offset).base)
    return collapsed(choices) if isinstance(choices, Tensor) else choices


def per_buffer(tape: Tape, pointer: Pointer, numbers: Sequence[Dense]) -> Dense:
    """For each element of the pointer, the number that belongs to its buffer."""
    result = numbers[0]
    for index, number in enumerate(numbers[1:], start=1):
        result = dense.select(tape, _is_choice(tape, _choices(tape, pointer), index), number, result)
    return result


def _is_choice(tape: Tape, choices: Dense, index: int) -> Dense:
    return dense.pointwise(tape, torch.eq, choices, dense.like(choices, index), dtype=torch.bool)


def rebased(tape: Tape, pointer: Pointer, starts: Sequence[int]) -> Dense | Affine:
    """The offsets, as if each buffer began at its entry in `starts`."""
    base = as_affine(pointer.offset).base
    distances = [dense.like(base, start - index * BUFFER_SPACING) for index, start in enumerate(starts)]
    return _moved(tape, pointer.offset, per_buffer(tape, pointer, distances))


def in_elements(tape: Tape, offset: Dense | Affine, size: int) -> Dense | Affine:
    """From an offset in bytes."""
    uneven = [axis for axis, stride in enumerate(as_affine(offset).strides) if stride % size]
    base, strides, sizes = as_affine(dense.spread(tape, as_affine(offset), uneven))
    base = dense.pointwise(tape, _rotated, base, dense.like(base, size.bit_length() - 1))
    return make_affine(base, [stride // size for stride in strides], sizes)


def in_bytes(tape: Tape, pointer: Pointer, size: int) -> Dense | Affine:
    """How far each element of the pointer is from the start of its own buffer."""
    base, strides, sizes = as_affine(rebased(tape, pointer, [0] * len(pointer.buffers)))
    base = dense.pointwise(tape, _unrotated, base, dense.like(base, size.bit_length() - 1))
    return make_affine(base, [wrap(stride * size, torch.int64) for stride in strides], sizes)


def _rotated(offset: Tensor, bits: Tensor) -> Tensor:
    return (offset >> bits) + (offset << 1 << (63 - bits))


def _unrotated(offset: Tensor, bits: Tensor) -> Tensor:
    aligned = offset << bits
    return aligned + ((offset - (aligned >> bits)) >> (63 - bits) >> 1 & ((1 << bits) - 1))


def is_by_address(pointer: Pointer) -> bool:
    return pointer.buffers[0].region == ANY_REGION


def at_address(tape: Tape, address: Dense | Affine, element: torch.dtype) -> Pointer:
    """Its offsets count from address 0. Which tensor it leads into is found at each access, as the tape runs."""
    everything = Buffer("an address", tape.inputs[-1], element, BUFFER_SPACING // 2, ANY_REGION)
    return Pointer((everything,), in_elements(tape, address, element.itemsize))


def address_of(tape: Tape, pointer: Pointer, size: int) -> Dense | Affine:
    shape = (1,) * len(as_affine(pointer.offset).base.shape)

    def start(buffer: Buffer) -> Dense:
        if buffer.region == ANY_REGION:
            return uniform(0, torch.int64, len(shape) - 1)
        return tape.apply(_start_of, [buffer.source], shape, tape.options.device, shape=shape, dtype=torch.int64)

    starts = per_buffer(tape, pointer, [start(buffer) for buffer in pointer.buffers])
    return _moved(tape, in_bytes(tape, pointer, size), starts)


def _start_of(argument: Tensor, shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.full(shape, argument.untyped_storage().data_ptr(), device=device)


def unify(tape: Tape, values: Sequence[Value]) -> tuple[tuple[Buffer, ...], list[Dense | Affine]]:
    """Express pointers as offsets among the same buffers."""
    pointers = [value for value in values if isinstance(value, Pointer)]
    if by_address := next(filter(is_by_address, pointers), None):  # an address leaves no bits to choose a buffer with
        size = by_address.buffers[0].dtype.itemsize
        return by_address.buffers, [in_elements(tape, address_of(tape, pointer, size), size) for pointer in pointers]
    buffers = tuple(dict.fromkeys(buffer for pointer in pointers for buffer in pointer.buffers))
    starts = {buffer: index * BUFFER_SPACING for index, buffer in enumerate(buffers)}
    return buffers, [rebased(tape, pointer, [starts[buffer] for buffer in pointer.buffers]) for pointer in pointers]


def targets(tape: Tape, pointer: Pointer, mask: Value) -> Iterator[tuple[Buffer, Affine, Value]]:
    """Each buffer that an access may touch, with its offsets and the mask of the elements that lead there."""
    if len(pointer.buffers) == 1:
        yield pointer.buffers[0], as_affine(pointer.offset), mask
        return
    choices, mask = _choices(tape, pointer), dense.densify(tape, mask)
    choices = dense.pointwise(
        tape, torch.clamp, choices, *(dense.like(choices, n) for n in (0, len(pointer.buffers) - 1))
    )
    for index, buffer in enumerate(pointer.buffers):
        offset = _moved(tape, pointer.offset, dense.like(choices, -index * BUFFER_SPACING))
        yield (
            buffer,
            as_affine(offset),
            dense.pointwise(tape, torch.bitwise_and, mask, _is_choice(tape, choices, index)),
        )
