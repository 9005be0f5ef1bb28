"""Which values depend on which: lifetimes, the scalars that steer a kernel, and loops that wait for other programs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from .ir import Block, Op, Region, walk

_READS = {"tt.load", "tt.atomic_load", "tt.atomic_rmw", "tt.atomic_cas"}
_ADDRESSING_OPERANDS = {"tt.addptr": slice(1, 2), "tt.load": slice(1, 2), "tt.store": slice(2, 3)}
_DECIDING_OPERANDS = {"scf.for": slice(3), "scf.if": slice(1), "scf.condition": slice(1), "cf.cond_br": slice(1)}
_MAY_WRITE = {"tt.store", "tt.atomic_store", "tt.atomic_rmw", "tt.atomic_cas", "tt.call"}
_CUMULATIVE = (3, 4, 5)  # the kinds of tt.atomic_rmw that change memory again when repeated: xor and the additions


def mark_last_uses(region: Region) -> None:
    """Note on each op the values of its own block that are dead after it."""
    uses = [[_used_by(op) for op in block.ops] for block in region]
    for position, block in enumerate(region):
        elsewhere = {name for other in uses[:position] + uses[position + 1 :] for names in other for name in names}
        alive = {*block.arguments, *(name for op in block.ops for name in op.results)} - elsewhere
        for op, used in zip(reversed(block.ops), reversed(uses[position]), strict=True):
            op.last_uses = sorted(alive & {*used, *op.results})
            alive.difference_update(op.last_uses)
            for nested in op.regions:
                mark_last_uses(nested)


def _used_by(op: Op) -> set[str]:
    return {name for user in (op, *walk(*op.regions)) for name in user.operands}


class Dataflow:
    """A cautious graph of the whole module: a value may depend on fewer values than it lists, never on more.

    What is read from memory depends on nothing.
    """

    def __init__(self, functions: Mapping[str, Region]) -> None:
        self._functions = functions
        self._ops = list(walk(*functions.values()))
        self._sources: defaultdict[str, set[str]] = defaultdict(set)
        for region in (*functions.values(), *(region for op in self._ops for region in op.regions)):
            blocks = {block.label: block for block in region}
            for op in (op for block in region for op in block.ops):
                for target, sources in _edges(op, blocks, functions):
                    self._sources[target].update(sources)

    def steering_values(self) -> set[str]:
        """The values that take part in an address, a mask or a decision."""
        return self._behind_operands(_ADDRESSING_OPERANDS | _DECIDING_OPERANDS)

    def branches_on_data(self) -> bool:
        deciding = self._behind_operands(_DECIDING_OPERANDS)
        return any(op.name in _READS and deciding.intersection(op.results) for op in self._ops)

    def spin(self) -> Op | None:
        """Find a read that a loop repeats until another program changes the memory: in a batch, that never comes."""
        zeros = {op.results[0] for op in self._ops if op.name == "arith.constant" and op.attributes["value"] == 0}
        for loop in (op for op in self._ops if op.name == "scf.while"):
            deciding = self._behind(loop.regions[0][0].ops[-1].operands[:1])
            inside = list(walk(*loop.regions))
            varying = {name for op in inside for name in op.results}
            carried = {name for region in loop.regions for name in region[0].arguments}
            counts = any(name in self._behind(self._sources[name]) for name in carried & deciding)
            is_idle = not counts and not any(op.name in _MAY_WRITE for op in inside)
            ops = _with_callees(inside, self._functions)
            reads = [op for op in ops if op.name in _READS and deciding.intersection(op.results)]
            moving = [op for op in reads if (varying | carried).intersection(op.operands[:2])]
            for op in reads:
                if (is_idle and not moving) or _polls(op, op in moving, zeros):
                    return op
        return None

    def _behind_operands(self, chosen: Mapping[str, slice]) -> set[str]:
        return self._behind(name for op in self._ops if op.name in chosen for name in op.operands[chosen[op.name]])

    def _behind(self, names: Iterable[str]) -> set[str]:
        found, pending = set(), list(names)
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                pending += self._sources[name]
        return found


def _with_callees(ops: Iterable[Op], functions: Mapping[str, Region]) -> Iterator[Op]:
    for op in ops:
        yield op
        if op.name == "tt.call":
            yield from _with_callees(walk(functions[op.attributes["callee"]]), functions)


def _polls(read: Op, moves_on: bool, zeros: set[str]) -> bool:
    if read.name == "tt.load":
        return bool(read.attributes.get("isVolatile"))
    if read.name == "tt.atomic_load" or (read.name == "tt.atomic_rmw" and read.operands[1] in zeros):
        return True
    return not moves_on and read.attributes.get("atomic_rmw_op") not in _CUMULATIVE  # a retry or a probe moves on


def _edges(op: Op, blocks: Mapping[str, Block], functions: Mapping[str, Region]) -> Iterator[tuple[str, list[str]]]:
    """Each value that the op defines or passes on, with the values that it comes from."""
    if op.name == "scf.for":
        body = op.regions[0][0]
        yield body.arguments[0], op.operands[:3]
        yield from _pair(body.arguments[1:], op.operands[3:], body.ops[-1].operands)
        yield from _pair(op.results, body.arguments[1:])
    elif op.name == "scf.while":
        before, after = op.regions[0][0], op.regions[1][0]
        yield from _pair(before.arguments, op.operands, after.ops[-1].operands)
        yield from _pair(after.arguments, before.ops[-1].operands[1:])
        yield from _pair(op.results, after.arguments)
    elif op.name == "scf.if":
        yields = [region[0].ops[-1].operands for region in op.regions if region]
        yield from _pair(op.results, op.operands * len(op.results), *yields)
    elif op.name == "tt.call":
        callee = functions[op.attributes["callee"]]
        yield from _pair(callee[0].arguments, op.operands)
        yield from ((result, [name for block in callee for name in block.ops[-1].operands]) for result in op.results)
    elif op.successors:
        yield from ((name, op.operands) for label in op.successors for name in blocks[label].arguments)
    elif op.name not in _READS:
        yield from ((result, op.operands) for result in op.results)


def _pair(targets: list[str], *sources: list[str]) -> Iterator[tuple[str, list[str]]]:
    return ((target, names) for target, *names in zip(targets, *sources, strict=True))
