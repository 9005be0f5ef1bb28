"""Branches and calls. Where programs disagree, each side runs with its own part of the batch."""

from collections.abc import Sequence

from ..frontend.ir import Block, Op, Region, walk
from ..runtime.tape import Node
from . import dense
from .batches import Subset, merge
from .elementwise import select
from .frame import Frame
from .rules import rule, run_block
from .values import Value, collapsed

_CHEAP = {"arith.select", "scf.if", "scf.yield", "tt.addptr", "tt.bitcast", "tt.broadcast", "tt.splat"}


def run_region(frame: Frame, region: Region, arguments: Sequence[Value], start: Block | None = None) -> list[Value]:
    """Trace a function's body or a combiner. Several blocks come from early returns, and never form a loop."""
    block = start or region[0]
    passed, terminator = run_block(frame, block, arguments), block.ops[-1]
    if not terminator.successors:
        return passed
    successors = [next(other for other in region if other.label == label) for label in terminator.successors]
    if terminator.name == "cf.br":
        return run_region(frame, region, passed, successors[0])
    middle = 1 + len(successors[0].arguments)
    handed_on, parts = (passed[1:middle], passed[middle:]), []
    for side, subset in _sides(frame, passed[0]):
        inner, values = _enter(frame, subset, handed_on[side])
        parts.append((subset, run_region(inner, region, values, successors[side])))
    return _rejoin(frame, parts)


def _sides(frame: Frame, condition: Value) -> list[tuple[int, Subset | None]]:
    """The programs that take the true side (0) and the false one (1). None stands for all."""
    taken = collapsed(frame.tape.read(dense.densify(frame.tape, condition)))
    if len(taken) == 1:
        return [(0 if taken else 1, None)]
    return [(side, Subset(chosen.nonzero().view(-1))) for side, chosen in enumerate((taken, ~taken))]


def _enter(frame: Frame, subset: Subset | None, values: Sequence[Value]) -> tuple[Frame, list[Value]]:
    if subset is None:
        return frame, list(values)
    return frame.inner(subset), [subset.take(frame.tape, value) for value in values]


def _rejoin(frame: Frame, parts: list[tuple[Subset | None, list[Value]]]) -> list[Value]:
    if len(parts) == 1 or not parts[0][1]:
        return parts[0][1]
    return merge(frame.tape, [(subset.positions, values) for subset, values in parts if subset is not None])


@rule("tt.call")
def _call(frame: Frame, op: Op, *arguments: Value) -> list[Value]:
    return run_region(frame.inner(), frame.functions[op.attributes["callee"]], arguments)


@rule("scf.if")
def _if(frame: Frame, op: Op, condition: Value) -> list[Value]:
    tape = frame.tape
    if isinstance(condition, Node) and all(inner.function or inner.name in _CHEAP for inner in walk(*op.regions)):
        # Computing both sides is cheaper than waiting for the device.
        sides = [run_block(frame, region[0], []) if region else [] for region in op.regions]
        return [
            select(tape, dense.reshape(tape, condition, (*condition.shape, *(1 for _ in kind.shape))), a, b, kind.dtype)
            for kind, a, b in zip(op.result_types, *sides, strict=True)
        ]
    parts = []
    for side, subset in _sides(frame, condition):
        region = op.regions[side]
        parts.append((subset, run_block(_enter(frame, subset, [])[0], region[0], []) if region else []))
    return _rejoin(frame, parts)
