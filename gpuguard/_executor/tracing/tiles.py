"""Reading and writing a buffer at Affine offsets, the cheapest way: a strided view, else windows picked by index."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..frontend.ir import Op
from ..runtime import accesses, addresses
from ..runtime.steps import ANY_REGION, Kind
from ..runtime.tape import WHOLE_BUFFER, Dense, Node, Shape, Tape
from . import dense
from .values import Affine, Buffer, as_affine, collapsed, common_shape, extremes

_Layout = tuple[Shape, Shape, int]  # the sizes, strides and offset of a view


class Memory(NamedTuple):
    """A buffer as one op sees it."""

    buffer: Buffer
    dtype: torch.dtype
    op: Op

    @property
    def length(self) -> int:
        return self.buffer.size // self.dtype.itemsize

    def elements(self, tape: Tape) -> Dense:
        """All of the buffer, as it is whenever a step uses it."""
        key = (self.buffer, self.dtype)
        if key not in tape.shared:
            whole = tape.shared[key] = self.view(tape, ((self.length,), (1,), 0))
            assert isinstance(whole, Node)
            whole.origin = WHOLE_BUFFER
        return tape.shared[key]

    def view(self, tape: Tape, layout: _Layout, region: int | None = None) -> Dense:
        source, dtype = self.buffer.source, self.dtype
        if dtype is self.buffer.dtype:
            return tape.view(torch.as_strided, source, *layout, shape=layout[0], dtype=dtype, memory=region)
        return tape.view(accesses.view_as, source, *layout, dtype, shape=layout[0], dtype=dtype, memory=region)

    @property
    def is_by_address(self) -> bool:
        return self.buffer.region == ANY_REGION

    def access(self, offsets: Affine) -> addresses.Access:
        return addresses.Access(self.dtype, offsets.strides, offsets.sizes, str(self.op))

    def holds(self, offsets: Affine) -> bool:
        """Is it known that all of these offsets are inside?"""
        if not isinstance(offsets.base, Tensor):
            return False
        (least, most), (below, above) = extremes(offsets.base), offsets.reach
        return least + below >= 0 and most + above < self.length

    def require(self, tape: Tape, offsets: Affine, mask: Dense | None) -> None:
        """Raise unless all unmasked windows are inside: now if that can be told, else when the tape gets there."""
        if self.holds(offsets):
            return
        message = (
            f"{self.op} reaches outside the storage of {self.buffer.name} ({self.length} elements): "
            "an offset is wrong or a mask is missing"
        )
        operands = [offsets.base, _or_everywhere(mask, offsets)]
        limit = self.length - offsets.reach[1]
        if any(isinstance(operand, Node) for operand in operands):
            tape.effect(accesses.require_below, operands, limit, message, rowwise=True)
        else:
            accesses.require_below(*operands, limit, message)  # type: ignore[arg-type, call-arg]


class Tile(NamedTuple):
    """The origin of a Node that holds just what was at these offsets at this time."""

    memory: Memory
    offsets: Affine
    clock: int


def _or_everywhere(mask: Dense | None, offsets: Affine) -> Dense:
    return dense.like(offsets.base, 1).bool() if mask is None else mask


def _windows(tape: Tape, memory: Memory, offsets: Affine, mask: Dense | None) -> Affine:
    """Keep only the strides that a window can have: positive, along axes where neither base nor mask varies."""
    varying = common_shape(value.shape for value in (offsets.base, mask) if value is not None)[1:]
    axes = [axis for axis in offsets.axes if varying[axis] > 1 or offsets.strides[axis] < 0]
    offsets = as_affine(dense.spread(tape, offsets, axes))
    if offsets.reach[1] >= memory.length:  # no window fits, so all must be masked off
        offsets = as_affine(dense.spread(tape, offsets, offsets.axes))
    return offsets._replace(base=collapsed(offsets.base)) if isinstance(offsets.base, Tensor) else offsets


def _as_view(offsets: Affine) -> _Layout | None:
    """One view of all windows, if they are evenly spaced."""
    starts = offsets.base
    if not isinstance(starts, Tensor) or starts.numel() != len(starts):
        return None
    starts = starts.reshape(-1)
    least, most = extremes(starts.diff()) if len(starts) > 1 else (0, 0)
    return ((len(starts), *offsets.sizes), (least, *offsets.strides), int(starts[0])) if 0 <= least == most else None


def _is_distinct(sizes: Shape, strides: Shape) -> bool:
    reach = 0
    for stride, size in sorted(zip(strides, sizes, strict=True)):
        if size > 1 and stride <= reach:
            return False
        reach += stride * (size - 1)
    return True


def read(tape: Tape, memory: Memory, offsets: Affine, mask: Dense | None = None) -> Dense:
    """The elements at these offsets. What the mask switches off is arbitrary."""
    if memory.is_by_address:
        offsets = _windows(tape, memory, offsets, mask)
        operands = [offsets.base, _or_everywhere(mask, offsets)]
        shape = common_shape([(1, *offsets.sizes), *(operand.shape for operand in operands)])
        operands.insert(0, memory.buffer.source)
        return tape.apply(
            addresses.load, operands, memory.access(offsets), shape=shape, dtype=memory.dtype, reads=ANY_REGION
        )
    if mask is not None and memory.holds(offsets):
        mask = None
    offsets = _windows(tape, memory, offsets, mask)
    memory.require(tape, offsets, mask)
    if memory.length == 0:
        return dense.like(offsets.base, 0).to(memory.dtype)
    if mask is None and (view := _as_view(offsets)):
        value = memory.view(tape, view, memory.buffer.region)
    else:
        starts = offsets.base if mask is None else dense.select(tape, mask, offsets.base, dense.like(offsets.base, 0))
        shape = common_shape([starts.shape, (1, *offsets.sizes)])
        operands, region = [memory.elements(tape), starts], memory.buffer.region
        value = tape.apply(
            accesses.gather, operands, *offsets[1:], shape=shape, dtype=memory.dtype, rowwise=True, reads=region
        )
    if mask is None and isinstance(value, Node):
        value.origin = Tile(memory, offsets, tape.clock)
    return value


def write(tape: Tape, memory: Memory, offsets: Affine, value: Dense, mask: Dense | None = None) -> None:
    offsets = _windows(tape, memory, offsets, mask)
    if not memory.is_by_address:
        memory.require(tape, offsets, mask)
    if memory.length == 0:
        return
    shape = common_shape([offsets.base.shape, (1, *offsets.sizes), *([] if mask is None else [mask.shape])])
    for dimension, size in enumerate(shape):
        if size == 1:  # several values for one address: any of them may win
            value = dense.narrow(tape, value, dimension, value.shape[dimension] - 1, value.shape[dimension])
    region, (starts, *window) = memory.buffer.region, offsets
    if memory.is_by_address:
        operands = [memory.buffer.source, starts, value, _or_everywhere(mask, offsets)]
        tape.write(region, addresses.store, operands, memory.access(offsets))
    elif mask is None and (view := _as_view(offsets)) and _is_distinct(*view[:2]):
        tape.write(region, Tensor.copy_, [memory.view(tape, view), value], kind=Kind.COPY, rowwise=True)
    elif mask is None:
        tape.write(
            region, accesses.scatter, [memory.elements(tape), starts, value], *window, Tensor.index_copy_, rowwise=True
        )
    else:
        tape.write(region, accesses.scatter_masked, [memory.elements(tape), starts, value, mask], *window, rowwise=True)


def accumulate(tape: Tape, memory: Memory, offsets: Affine, value: Dense) -> None:
    """Add to memory. The value has its full shape, and all that goes to one address counts."""
    offsets = _windows(tape, memory, offsets, None)
    if not _is_distinct(offsets.sizes, offsets.strides):
        offsets = as_affine(dense.spread(tape, offsets, offsets.axes))
    memory.require(tape, offsets, None)
    shape = common_shape([offsets.base.shape, (1, *offsets.sizes)])
    if shape != value.shape:
        value = tape.apply(_sum_to, [value], shape, shape=shape, dtype=value.dtype)
    region, (starts, *window) = memory.buffer.region, offsets
    if (view := _as_view(offsets)) and _is_distinct(*view[:2]):
        tape.write(region, Tensor.add_, [memory.view(tape, view), value], rowwise=True)
    else:
        tape.write(
            region, accesses.scatter, [memory.elements(tape), starts, value], *window, Tensor.index_add_, rowwise=True
        )


def _sum_to(value: Tensor, shape: Shape) -> Tensor:
    return value.sum_to_size(shape).to(value.dtype)
