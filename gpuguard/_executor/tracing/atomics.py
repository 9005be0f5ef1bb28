"""Rules for atomics."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..frontend.ir import Op
from ..runtime import addresses, atomics
from ..runtime.tape import Dense
from ..scalars import integers
from ..scalars.constants import Function, uniform
from . import dense, overlaps, pointers
from .frame import Frame
from .memory import accumulate, everywhere
from .rules import rule
from .tiles import Memory
from .values import Pointer, Value, as_affine

# By tt.atomic_rmw's kind. Triton builds a float's maximum and minimum from these.
_OPERATIONS: dict[int, Function] = {
    1: torch.bitwise_and,
    2: torch.bitwise_or,
    3: torch.bitwise_xor,
    4: torch.add,
    5: torch.add,
    6: torch.maximum,
    7: torch.minimum,
    8: integers.FUNCTIONS["arith.maxui"],
    9: integers.FUNCTIONS["arith.minui"],
    10: lambda old, new: new,
}


@rule("tt.atomic_rmw")
def _update(frame: Frame, op: Op, pointer: Pointer, value: Value, mask: Value | None = None) -> Value:
    operation = _OPERATIONS[op.attributes["atomic_rmw_op"]]
    is_by_address = pointers.is_by_address(pointer)
    if operation is torch.add and op.results[0] in op.last_uses and not is_by_address:
        accumulate(frame, op, pointer, value, mask)
        return value  # which stands in for a result that nothing uses
    return _apply(frame, op, pointer, [value], mask, functools.partial(atomics.update, combine=operation))


@rule("tt.atomic_cas")
def _swap(frame: Frame, op: Op, pointer: Pointer, expected: Value, value: Value, mask: Value | None = None) -> Value:
    return _apply(frame, op, pointer, [expected, value], mask, atomics.compare_and_swap)


def _apply(
    frame: Frame,
    op: Op,
    pointer: Pointer,
    operands: Sequence[Value],
    mask: Value | None,
    function: Callable[..., Any],
) -> Value:
    """Call the function with one lane for each element of each program, however alike they are."""
    tape, shape = frame.tape, (len(frame), *op.type.shape)
    count = math.prod(shape)
    result: Dense = uniform(0, op.type.dtype, len(op.type.shape))
    for buffer, offsets, chosen in pointers.targets(tape, pointer, everywhere(op) if mask is None else mask):
        memory = Memory(buffer, op.type.dtype, op)
        overlaps.note(frame, overlaps.Use.WRITE, memory, offsets)
        starts, active = dense.densify(tape, offsets), dense.densify(tape, chosen)
        if memory.is_by_address:
            target: Dense = buffer.source
            call: Function = functools.partial(
                addresses.atomic, function, addresses.Access(memory.dtype, (), (), str(op))
            )
        else:
            if not memory.holds(offsets):
                memory.require(tape, as_affine(starts), active)
            if not memory.length:
                continue
            target, call = memory.elements(tape), function
        values = [starts, *(dense.densify(tape, operand) for operand in operands), active]
        lanes = [dense.reshape(tape, dense.expand(tape, value, shape), (count,)) for value in values]
        found = tape.write(buffer.region, call, [target, *lanes], shape=(count,), dtype=memory.dtype)
        result = dense.select(tape, active, dense.reshape(tape, found, shape), result)
    return result
