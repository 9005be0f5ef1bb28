"""Branches, loops and calls. Where programs disagree, each side runs with its own part of the batch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..frontend.ir import Block, Op, Region, walk
from ..runtime.tape import Dense, Node
from ..scalars.integers import zero_extend
from . import dense
from .batches import Subset, merge
from .elementwise import select
from .frame import Frame
from .rules import rule, run_block
from .values import Value, collapsed, single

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


class _Loop:
    """The programs that are still in a loop, and the results of those that have left it."""

    def __init__(self, frame: Frame) -> None:
        self.frame = self._outer = frame
        self.positions = torch.arange(len(frame), device="cpu")
        self._finished: list[tuple[Tensor, list[Value]]] = []

    def keep(self, staying: Tensor, results: list[Value]) -> list[Value]:
        """Retire the other programs with these results, and return the values of those that stay."""
        tape, gone, kept = self.frame.tape, Subset((~staying).nonzero().view(-1)), Subset(staying.nonzero().view(-1))
        self._finished.append((self.positions[gone.positions], [gone.take(tape, value) for value in results]))
        self.positions = self.positions[kept.positions]
        self.frame = self._outer.inner(Subset(self.positions))
        return [kept.take(tape, value) for value in results]

    def finish(self, results: list[Value]) -> list[Value]:
        return merge(self.frame.tape, [*self._finished, (self.positions, results)])


def _trip_count(start: Tensor, stop: Tensor, step: Tensor) -> Tensor:
    return torch.where(step > 0, -((start - stop) // step.clamp(min=1)), 0).clamp(min=0)


@rule("scf.for")
def _for(frame: Frame, op: Op, start: Dense, stop: Dense, step: Dense, *initial: Value) -> list[Value]:
    tape, body = frame.tape, op.regions[0][0]
    widen = zero_extend if op.attributes.get("unsignedCmp") else lambda bound: bound.to(torch.int64, copy=True)
    bounds = [dense.pointwise(tape, widen, bound, dtype=torch.int64) for bound in (start, stop, step)]
    trips = tape.read(dense.pointwise(tape, _trip_count, *bounds))
    loop, carried, done = _Loop(frame), [start, step, *initial], 0
    for last in trips.unique().tolist():
        for _ in range(last - done):
            index, step = dense.densify(tape, carried[0]), dense.densify(tape, carried[1])
            carried = [dense.add(tape, index, step), step, *run_block(loop.frame, body, [index, *carried[2:]])]
            tape.checkpoint()
        done = last
        if len(trips) > 1 and single(staying := collapsed(trips[loop.positions] > done)) is None:
            carried = loop.keep(staying, carried)
    return loop.finish(carried)[2:]


@rule("scf.while")
def _while(frame: Frame, op: Op, *initial: Value) -> list[Value]:
    tape, (before,), (after,) = frame.tape, *op.regions
    loop, carried = _Loop(frame), list(initial)
    while True:
        condition, *carried = run_block(loop.frame, before, carried)
        staying = collapsed(tape.read(dense.densify(tape, condition)))
        if len(staying) > 1:
            carried = loop.keep(staying, carried)
        elif not staying:
            return loop.finish(carried)
        carried = run_block(loop.frame, after, carried)
        tape.checkpoint()
