"""Rules for the ops that work element by element, pointer arithmetic among them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..frontend.ir import FLOAT8, Op
from ..runtime.tape import Dense, Node, Tape
from ..scalars.constants import Function, scalar, uniform
from . import affine, dense, pointers
from .frame import Frame
from .rules import ELEMENTWISE, rule
from .tiles import Tile
from .values import BUFFER_SPACING, Affine, Box, Pointer, Split, Value, collapsed, make_affine, single

_Shortcut = Callable[[Frame, Value, Value], Value | None]
_SHORTCUTS: dict[str, _Shortcut] = {
    "arith.addi": affine.add,
    "arith.subi": affine.subtract,
    "arith.muli": affine.multiply,
    "arith.shli": affine.shift_left,
    "arith.divsi": affine.divide,
    "arith.remsi": affine.remainder,
    "arith.andi": affine.conjoin,
    "arith.addf": lambda _, a, b: b if _is_minus_zero(a) else a if _is_minus_zero(b) else None,
}


@rule(ELEMENTWISE)
def _elementwise(frame: Frame, op: Op, *operands: Value) -> Value:
    assert op.function is not None
    if not operands:
        return op.function()
    result = _shortcut(frame, op, operands)
    if result is None:
        result = apply(frame.tape, op.function, operands, op.type.dtype)
    if _widens(op) and isinstance(result, Node) and isinstance(operands[0], Node):
        result.origin = operands[0].origin if isinstance(operands[0].origin, Tile) else None  # the same numbers
    if isinstance(result, Tensor) and not result.is_floating_point():
        return collapsed(result)
    return result


def _is_minus_zero(value: Value) -> bool:
    """Adding it changes no number."""
    return (number := single(value)) == 0 and isinstance(number, float) and math.copysign(1, number) < 0


def _widens(op: Op) -> bool:
    return op.name == "arith.extf" and op.operand_types[0].element not in FLOAT8


def _shortcut(frame: Frame, op: Op, operands: Sequence[Value]) -> Value | None:
    if shortcut := _SHORTCUTS.get(op.name):
        return shortcut(frame, *operands)
    if op.name in ("arith.extsi", "arith.extui"):
        return affine.extend(operands[0], op.type.dtype, op.name == "arith.extsi")
    if op.name == "arith.trunci":
        return affine.truncate(frame.tape, operands[0], op.type.dtype)
    if op.name == "arith.cmpi" and (predicate := op.attributes["predicate"]) >= 2:
        is_unsigned, ordering = divmod(predicate - 2, 4)  # <, <=, >, >=
        a, b = operands if ordering < 2 else operands[::-1]
        return affine.less_than(a, b, or_equal=ordering % 2 == 1, is_signed=not is_unsigned)
    return None


def apply(tape: Tape, function: Function, operands: Sequence[Value], dtype: torch.dtype) -> Dense | Split:
    """Apply the function, to each part separately if an operand is in two."""

    def to(parts: Sequence[Value]) -> Dense:
        values = [dense.densify(tape, part) for part in parts]
        if function is torch.where:
            return dense.select(tape, *values)
        return dense.pointwise(tape, function, *values, dtype=dtype)

    operands = [_as_split(operand) if isinstance(operand, Box) else operand for operand in operands]
    split = next((operand for operand in operands if isinstance(operand, Split)), None)
    if split is None:
        return to(operands)
    axis, cut, size = split[:3]
    head = to([dense.crop(tape, operand, axis, 0, cut) for operand in operands])
    return Split(axis, cut, size, head, to([dense.crop(tape, operand, axis, cut, size) for operand in operands]))


def _as_split(box: Box) -> Box | Split:
    if len(box.ranges) == 1:
        ((axis, (start, stop, size)),) = box.ranges.items()
        if single(start) == 0 and (cut := single(stop)) and cut < size:
            return Split(
                axis, int(cut), size, uniform(True, torch.bool, box.rank), uniform(False, torch.bool, box.rank)
            )
    return box


@rule("arith.select")
def _select(frame: Frame, op: Op, condition: Value, a: Value, b: Value) -> Value:
    if not op.operand_types[0].shape:  # one condition for a whole block
        condition = dense.densify(frame.tape, condition)
        condition = dense.reshape(frame.tape, condition, (condition.shape[0], *(1 for _ in op.type.shape)))
    return select(frame.tape, condition, a, b, op.type.dtype)


def select(tape: Tape, condition: Value, a: Value, b: Value, dtype: torch.dtype) -> Value:
    if (decided := single(condition)) is not None:
        return a if decided else b
    if isinstance(a, Pointer):
        buffers, (a, b) = pointers.unify(tape, [a, b])
        offset = select(tape, dense.densify(tape, condition), a, b, torch.int64)
        return Pointer(buffers, offset if isinstance(offset, Affine) else dense.densify(tape, offset))
    if isinstance(a, Affine) and isinstance(b, Affine) and a[1:] == b[1:]:
        return a._replace(base=dense.select(tape, dense.densify(tape, condition), a.base, b.base))
    return apply(tape, torch.where, [condition, a, b], dtype)


@rule("tt.get_program_id")
def _program_id(frame: Frame, op: Op) -> Value:
    axis, (x, y, _) = op.attributes["axis"], frame.grid
    return collapsed((frame.programs // (1, x, x * y)[axis] % frame.grid[axis]).int())


@rule("tt.get_num_programs")
def _program_count(frame: Frame, op: Op) -> Value:
    return scalar(frame.grid[op.attributes["axis"]], torch.int32)


@rule("tt.make_range")
def _range(frame: Frame, op: Op) -> Value:
    indices = make_affine(uniform(op.attributes["start"], torch.int32, 1), (1,), op.type.shape)
    return indices if frame.tape.options.rewrites else dense.densify(frame.tape, indices)


@rule("tt.addptr")
def _advance(frame: Frame, op: Op, pointer: Pointer, offset: Value) -> Value:
    tape, wide = frame.tape, affine.extend(offset, torch.int64)
    if op.keeps_all_bits:
        size = op.type.dtype.itemsize
        distance = affine.scaled(tape, dense.convert(tape, dense.densify(tape, offset), torch.int64), size)
        address = affine.total(tape, pointers.address_of(tape, pointer, size), distance)
        return pointers.at_address(tape, dense.densify(tape, address), op.type.dtype)
    if wide is None and isinstance(offset, Affine) and _cannot_wrap_in_bounds(pointer, offset):
        wide = offset._replace(base=dense.convert(tape, offset.base, torch.int64))
    if wide is None:
        wide = dense.convert(tape, dense.densify(tape, offset), torch.int64)
    return pointer._replace(offset=affine.total(tape, pointer.offset, wide))


def _cannot_wrap_in_bounds(pointer: Pointer, offset: Affine) -> bool:
    """An offset that wraps is 2**32 elements from one that does not, so at most one of them is in a smaller buffer."""
    is_small = all(buffer.size < 1 << 32 for buffer in pointer.buffers)
    return offset.dtype is torch.int64 or (offset.dtype is torch.int32 and isinstance(offset.base, Node) and is_small)


@rule("tt.bitcast", "arith.bitcast")
def _bitcast(frame: Frame, op: Op, value: Value) -> Value:
    tape, dtype = frame.tape, op.type.dtype
    if isinstance(value, Pointer):
        return _reinterpret(tape, op, value)
    if isinstance(value, Split):
        return value._replace(head=dense.bitcast(tape, value.head, dtype), tail=dense.bitcast(tape, value.tail, dtype))
    return dense.bitcast(tape, dense.densify(tape, value), dtype)


def _reinterpret(tape: Tape, op: Op, pointer: Pointer) -> Pointer:
    """Offsets count elements, so they change with the elements' size."""
    old, new = op.operand_types[0].dtype.itemsize, op.type.dtype.itemsize
    if old == new:
        return pointer
    if pointers.is_by_address(pointer):
        return pointers.at_address(tape, pointers.address_of(tape, pointer, old), op.type.dtype)
    count = len(pointer.buffers)
    offset = pointers.in_elements(tape, pointers.in_bytes(tape, pointer, old), new)
    starts = [uniform(index * BUFFER_SPACING, torch.int64, len(op.type.shape)) for index in range(count)]
    return Pointer(pointer.buffers, affine.total(tape, offset, pointers.per_buffer(tape, pointer, starts)))


@rule("tt.ptr_to_int")
def _address(frame: Frame, op: Op, pointer: Pointer) -> Value:
    return pointers.address_of(frame.tape, pointer, op.operand_types[0].dtype.itemsize)


@rule("tt.int_to_ptr")
def _pointer_at(frame: Frame, op: Op, address: Value) -> Value:
    if op.keeps_all_bits or not isinstance(address, Affine):
        address = dense.densify(frame.tape, address)
    return pointers.at_address(frame.tape, address, op.type.dtype)
