"""Rules for the ops that compute nothing."""

import itertools
from typing import Any

from torch import Tensor

from ..frontend.ir import Op, Type
from ..runtime.accesses import require
from ..scalars.conversions import decode
from . import dense
from .frame import Frame
from .rules import rule
from .values import Pointer, Value


@rule(
    "gpu.barrier", "ttg.barrier", "llvm.intr.assume", "tt.grid_dependency_wait", "tt.grid_dependency_launch_dependents"
)
def _nothing(frame: Frame, op: Op, *operands: Value) -> None:
    """Each op is complete for all threads before the next one starts."""


@rule("tt.assert")
def _assert(frame: Frame, op: Op, condition: Value) -> None:
    message = f"device-side assertion {op.attributes['message']!r} failed in {op}"
    frame.tape.effect(require, [dense.densify(frame.tape, condition)], RuntimeError, message)


@rule("tt.print")
def _print(frame: Frame, op: Op, *operands: Value) -> None:
    x, y, _ = frame.grid
    pids = [(program % x, program // x % y, program // (x * y)) for program in frame.programs.tolist()]
    if not operands:
        frame.tape.effect(print, [], "\n".join(f"pid {pid}{op.attributes['prefix']}" for pid in pids))
    for index, (value, kind) in enumerate(zip(operands, op.operand_types, strict=True)):
        value = dense.densify(frame.tape, value.offset if isinstance(value, Pointer) else value)
        frame.tape.effect(_print_elements, [value], pids, kind, op.attributes, index)


def _print_elements(value: Tensor, pids: list[Any], kind: Type, attributes: dict[str, Any], index: int) -> None:
    numbers = decode(value, kind.element).expand(len(pids), *kind.shape).flatten().tolist()
    is_unsigned = attributes["hex"] or not attributes.get("isSigned", [1] * (index + 1))[index]
    for (pid, *position), number in zip(itertools.product(pids, *map(range, kind.shape)), numbers, strict=True):
        if isinstance(number, float):
            text = f"{number:f}"
        else:
            text = format(
                number % 256**kind.dtype.itemsize if is_unsigned else int(number), "#x" if attributes["hex"] else ""
            )
        print(f"pid {pid} idx ({', '.join(map(str, position))}){attributes['prefix']}{text}")
