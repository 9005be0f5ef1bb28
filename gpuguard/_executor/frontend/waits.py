"""Finding the loops that wait for another program. In a batch that runs in lockstep, what they wait for never comes."""

import enum
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from .dataflow import DECIDING_OPERANDS, READS, WRITES, Dataflow
from .ir import Block, Op, Region, blocks_of, walk

LOCKED = "gpuguard.locked"  # its regions try for a lock, and do what the lock guards
WAIT = "gpuguard.wait"  # an scf.while; the attribute `state` lists the carried values that can end it
OBSERVE = "gpuguard.observe"  # its operand was read from memory, and can end a wait

_CUMULATIVE = (3, 4, 5)  # the kinds of tt.atomic_rmw that change memory again when repeated: xor and the additions
_EXCHANGE = 10


class Waiting(enum.Enum):
    NEVER = enum.auto()
    FOR_LOCKS = enum.auto()  # each of which is released in the block that took it, so programs can still be batched
    FOR_PROGRAMS = enum.auto()  # so each program runs by itself


class _Lock(NamedTuple):
    block: Block
    loop: Op
    release: Op

    @property
    def ops(self) -> list[Op]:
        return self.block.ops[self.block.ops.index(self.loop) : self.block.ops.index(self.release) + 1]


def mark_waits(functions: Mapping[str, Region], entry: Region, dataflow: Dataflow, rewrites: bool) -> Waiting:
    analysis = _Analysis(functions, entry, dataflow)
    blocks = list(blocks_of(*functions.values()))
    loops = [(block, op) for block in blocks for op in block.ops if op.name == "scf.while" and analysis.waits(op)]
    polls = any(op.name == "tt.atomic_poll" for op in analysis.ops)
    if not loops and not polls:
        return Waiting.NEVER
    locks = [lock for block, loop in loops if (lock := analysis.as_lock(block, loop))]
    if rewrites and not polls and len(locks) == len(loops) and analysis.are_only_locks(locks):
        for lock in locks:
            _enclose(lock, functions)
        return Waiting.FOR_LOCKS
    observed: set[str] = set()
    for _, loop in loops:
        state = analysis.state_of(loop)
        observed.update(name for op in analysis.inside(loop) if op.name in READS for name in state & {*op.results})
        loop.attributes["state"] = [at for at, name in enumerate(loop.regions[0][0].arguments) if name in state]
    for _, loop in loops:
        loop.name = WAIT
    for block in blocks:
        block.ops = [each for op in block.ops for each in _with_observer(op, observed)]
    return Waiting.FOR_PROGRAMS


def _with_observer(op: Op, observed: set[str]) -> list[Op]:
    return [op, Op(OBSERVE, op.results[:1], [], [])] if observed.intersection(op.results) else [op]


def _enclose(lock: _Lock, functions: Mapping[str, Region]) -> None:
    """Replace a lock's loop, and what follows up to its release, with one op."""
    loop, *guarded = lock.ops
    inside = set(walk([Block(ops=guarded)]))
    used = {name for op in walk(*functions.values()) if op not in inside for name in op.operands}
    results = {n: kind for op in guarded for n, kind in zip(op.results, op.result_types, strict=True) if n in used}
    section = Block(ops=[*guarded, Op("scf.yield", list(results), [], [])])
    locked = Op(LOCKED, [], list(results), [], {}, [loop.regions[0], [section]], [], [*results.values()], loop.location)
    first = lock.block.ops.index(loop)
    lock.block.ops[first : first + len(guarded) + 1] = [locked]


class _Analysis:
    def __init__(self, functions: Mapping[str, Region], entry: Region, dataflow: Dataflow) -> None:
        self.ops = list(walk(*functions.values()))
        self._functions, self._dataflow = functions, dataflow
        self._numbers = {op.results[0]: op.attributes["value"] for op in self.ops if op.name == "arith.constant"}
        parameters = zip(entry[0].arguments, entry[0].argument_types, strict=True)
        self._pointers = {name for name, kind in parameters if kind.is_pointer}

    def inside(self, loop: Op) -> list[Op]:
        return list(self._with_callees(walk(*loop.regions)))

    def _with_callees(self, ops: Iterable[Op]) -> Iterator[Op]:
        for op in ops:
            yield op
            if op.name == "tt.call":
                yield from self._with_callees(walk(self._functions[op.attributes["callee"]]))

    def _may_meet(self, a: Op, b: Op) -> bool:
        """Could two accesses lead into the same argument?"""
        first, second = (self._dataflow.behind(op.operands[:1]) & self._pointers for op in (a, b))
        return not first or not second or bool(first & second)

    def waits(self, loop: Op) -> bool:
        """Does the loop repeat a read until another program changes the memory?"""
        deciding, inside = self._dataflow.behind(loop.regions[0][0].ops[-1].operands[:1]), self.inside(loop)
        carried = {name for region in loop.regions for name in region[0].arguments}
        varying = carried | {name for op in walk(*loop.regions) for name in op.results}
        reads = [op for op in inside if op.name in READS and deciding.intersection(op.results)]
        moving = [op for op in reads if varying.intersection(op.operands[:2])]
        counts = any(self._dataflow.depends_on_itself(name) for name in carried & deciding)
        writes = any(op.name in WRITES and self._may_meet(op, read) for op in inside for read in reads)
        if reads and not (counts or writes or moving):
            return True
        return any(self._polls(op, op in moving) for op in reads)

    def _polls(self, read: Op, moves_on: bool) -> bool:
        if read.name == "tt.load":
            return bool(read.attributes.get("isVolatile"))
        if read.name in ("tt.atomic_load", "tt.atomic_poll"):
            return True
        if read.name == "tt.atomic_cas" and read.operands[1] == read.operands[2]:
            return True
        if read.name == "tt.atomic_rmw" and self._numbers.get(read.operands[1]) == 0:
            return True
        return not moves_on and read.attributes.get("atomic_rmw_op") not in _CUMULATIVE  # a retry or a search moves on

    def state_of(self, loop: Op) -> set[str]:
        """The values that can end a wait. A round in which they are as in an earlier one has achieved nothing."""
        inside = self.inside(loop)
        names = [
            name for op in inside if op.name in DECIDING_OPERANDS for name in op.operands[DECIDING_OPERANDS[op.name]]
        ]
        state: set[str] = set()
        while not state.issuperset(names):
            state = self._dataflow.behind(names)
            reads = [op for op in inside if op.name in READS and state.intersection(op.results)]
            writes = [op for op in inside if op.name in WRITES and any(self._may_meet(op, read) for read in reads)]
            names += [name for op in (*reads, *writes) for name in op.operands]
        return state

    def as_lock(self, block: Block, loop: Op) -> _Lock | None:
        """Recognise a loop that swaps one constant into a lock, and a later op of its block that puts another back."""
        accesses = [op for op in self.inside(loop) if op.name in READS | WRITES]
        if loop.operands or loop.results or len(accesses) != 1 or (take := accesses[0]) not in loop.regions[0][0].ops:
            return None
        taken = self._stored_number(take)
        for op in block.ops[block.ops.index(loop) + 1 :]:
            if op.name in WRITES and op.operands[0] == take.operands[0]:
                free = self._stored_number(op)
                expected = self._numbers.get(take.operands[1]) if take.name == "tt.atomic_cas" else free
                is_lock = taken is not None and free is not None and taken != free == expected
                return _Lock(block, loop, op) if is_lock else None
        return None

    def _stored_number(self, op: Op) -> object:
        if op.name not in WRITES or op.attributes.get("atomic_rmw_op", _EXCHANGE) != _EXCHANGE:
            return None
        return self._numbers.get(op.operands[2 if op.name == "tt.atomic_cas" else 1])

    def are_only_locks(self, locks: list[_Lock]) -> bool:
        """Whoever holds one of them must be able to release it, and nothing else may."""
        guarded = [op for lock in locks for op in self._with_callees(walk([Block(ops=lock.ops)]))]
        if len(set(guarded)) < len(guarded):
            return False
        others = [op for op in self.ops if op.name in WRITES and op not in guarded]
        return not any(self._may_meet(op, lock.release) for op in others for lock in locks)
