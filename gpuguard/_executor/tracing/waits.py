"""Rules for the loops that wait for another program. frontend/waits.py finds them."""

import itertools
from collections.abc import Hashable

import torch

from ..frontend.ir import Op
from ..frontend.waits import LOCKED, OBSERVE, WAIT
from ..runtime.tape import Tape
from ..scalars.constants import INTEGER_OF_SIZE
from . import dense
from .batches import Subset, merge
from .frame import Frame
from .memory import load
from .rules import rule, run_block
from .values import Pointer, Value

_TURNS_BEFORE_TIMEOUT = 4


@rule(LOCKED)
def _locked(frame: Frame, op: Op) -> list[Value]:
    """All programs try for their locks. Those that get one run the guarded ops together; the rest try again."""
    tape, (attempt,), (section,) = frame.tape, *op.regions
    waiting, parts, failures = torch.arange(len(frame), device="cpu"), [], 0
    while len(waiting):
        (condition,) = run_block(frame.inner(Subset(waiting)), attempt, [])
        is_blocked = tape.read(dense.densify(tape, condition)).expand(len(waiting))
        holders, waiting = waiting[~is_blocked], waiting[is_blocked]
        if len(holders):
            parts.append((holders, run_block(frame.inner(Subset(holders)), section, [])))
        else:
            tape.pause(f"The spin lock at {op.location}", is_stuck=failures > 0)
        failures = 0 if len(holders) else failures + 1
    return merge(tape, parts)


def _bits(tape: Tape, value: Value) -> Hashable:
    value = dense.densify(tape, value.offset if isinstance(value, Pointer) else value)
    return tuple(tape.read(dense.bitcast(tape, value, INTEGER_OF_SIZE[value.dtype.itemsize])).flatten().tolist())


@rule(OBSERVE)
def _observe(frame: Frame, op: Op, value: Value) -> None:
    frame.observed.append(_bits(frame.tape, value))


class _Patience:
    """Decides when a waiting program lets the others run."""

    def __init__(self, tape: Tape, where: str) -> None:
        self._tape, self._where = tape, where
        self._seen: set[Hashable] = set()
        self._has_paused = False

    def after_round(self, state: Hashable) -> None:
        is_repeat = state in self._seen
        self._seen.add(state)
        # A loop that counts its tries never repeats itself. It pauses ever more seldom, as each pause costs a trace.
        should_pause = is_repeat or len(self._seen).bit_count() == 1
        if should_pause:
            self._tape.pause(self._where, is_stuck=is_repeat and self._has_paused)
        self._has_paused = should_pause


@rule(WAIT)
def _wait(frame: Frame, op: Op, *initial: Value) -> list[Value]:
    """The frame has one program."""
    tape, (before,), (after,) = frame.tape, *op.regions
    patience, carried, first = _Patience(tape, f"The loop at {op.location}"), list(initial), len(frame.observed)
    while True:
        condition, *carried = run_block(frame, before, carried)
        if not tape.read(dense.densify(tape, condition)):
            return carried
        carried = run_block(frame, after, carried)
        patience.after_round((*frame.observed[first:], *(_bits(tape, carried[at]) for at in op.attributes["state"])))
        del frame.observed[first:]


@rule("tt.atomic_poll")
def _poll(frame: Frame, op: Op, pointer: Pointer, expected: Value, timeout: Value | None = None) -> Value:
    tape, wanted = frame.tape, dense.densify(frame.tape, expected)
    patience, has_arrived = _Patience(tape, str(op)), torch.zeros((), dtype=torch.bool, device="cpu")
    for turn in itertools.count():
        found = dense.densify(tape, load(frame, op, wanted.dtype, pointer))
        has_arrived = has_arrived | tape.read(dense.pointwise(tape, torch.eq, found, wanted, dtype=torch.bool))
        if has_arrived.all() or (timeout is not None and turn == _TURNS_BEFORE_TIMEOUT):
            break
        patience.after_round(int(has_arrived.sum()) if timeout is None else turn)
    return has_arrived
