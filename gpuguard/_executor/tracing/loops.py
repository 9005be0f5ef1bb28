"""Rules for loops. A program that has finished one leaves the batch until all have."""

import torch
from torch import Tensor

from ..frontend.ir import Op, walk
from ..runtime.tape import Dense
from ..scalars.integers import zero_extend
from . import dense, rounds
from .batches import Subset, merge
from .frame import Frame
from .rules import rule, run_block
from .values import Value, collapsed, single


class _Loop:
    """The programs that are still in a loop, and the results of those that have left it."""

    def __init__(self, frame: Frame) -> None:
        self.frame = self._outer = frame
        self.positions = torch.arange(len(frame), device="cpu")
        self._finished: list[tuple[Tensor, list[Value]]] = []

    def keep(self, staying: Tensor, results: list[Value]) -> list[Value]:
        """Retire the other programs with these results, and return the values of those that stay."""
        tape, gone, kept = self.frame.tape, Subset((~staying).nonzero().view(-1)), Subset(staying.nonzero().view(-1))
        self._finished.append(
            (self.positions[gone.positions], [gone.take(tape, value, copy=True) for value in results])
        )
        self.positions = self.positions[kept.positions]
        self.frame = self._outer.inner(Subset(self.positions))
        return [kept.take(tape, value) for value in results]

    def finish(self, results: list[Value]) -> list[Value]:
        return merge(self.frame.tape, [*self._finished, (self.positions, results)])


def _trip_count(start: Tensor, stop: Tensor, step: Tensor) -> Tensor:
    return torch.where(step > 0, -((start - stop) // step.clamp(min=1)), 0).clamp(min=0)


@rule("scf.for")
def _for(frame: Frame, op: Op, start: Dense, stop: Dense, step: Dense, *initial: Value) -> list[Value]:
    tape = frame.tape
    widen = zero_extend if op.attributes.get("unsignedCmp") else lambda bound: bound.to(torch.int64, copy=True)
    bounds = [dense.pointwise(tape, widen, bound, dtype=torch.int64) for bound in (start, stop, step)]
    trips = collapsed(tape.read(dense.pointwise(tape, _trip_count, *bounds)))
    carried = [start, step, *initial]
    if len(trips) == 1 or not tape.options.rewrites or "recurrences" in op.attributes:
        return _run_trips(frame, op, carried, trips)[2:]
    if not any(inner.name == "arith.cmpi" and inner.type.shape for inner in walk(*op.regions)):
        return _run_trips(frame, op, carried, trips)[2:]
    # A mask usually cuts only a program's last round, as on attention's diagonal: the others then need none.
    order = trips.argsort(stable=True)
    subset, trips = Subset(order), trips[order]
    inner, carried = frame.inner(subset), [subset.take(tape, value) for value in carried]
    carried = _run_trips(inner, op, carried, (trips - 1).clamp(min=0))
    results, back = _run_trips(inner, op, carried, collapsed(trips.clamp(max=1)))[2:], Subset(order.argsort())
    return [back.take(tape, value) for value in results]


def _run_trips(frame: Frame, op: Op, carried: list[Value], trips: Tensor) -> list[Value]:
    """`carried` starts with the index and the step."""
    loop, done = _Loop(frame), 0
    for last in trips.unique().tolist():
        carried, done = rounds.run(loop.frame, op, carried, last - done), last
        if len(trips) > 1 and single(staying := collapsed(trips[loop.positions] > done)) is None:
            carried = loop.keep(staying, carried)
    return loop.finish(carried)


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
