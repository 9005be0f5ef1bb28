"""Which values depend on which: lifetimes, and the scalars that steer a kernel."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from .ir import Block, Op, Region, blocks_of, walk

READS = {"tt.load", "tt.atomic_load", "tt.atomic_poll", "tt.atomic_rmw", "tt.atomic_cas"}
WRITES = {"tt.store", "tt.atomic_store", "tt.atomic_rmw", "tt.atomic_cas"}
_ADDRESSING_OPERANDS = {"tt.addptr": slice(1, 2), "tt.load": slice(1, 2), "tt.store": slice(2, 3)}
DECIDING_OPERANDS = {"scf.for": slice(3), "scf.if": slice(1), "scf.condition": slice(1), "cf.cond_br": slice(1)}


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


def free_values(op: Op) -> list[str]:
    """The values from outside that an op's regions use."""
    inside = list(walk(*op.regions))
    defined = {name for block in blocks_of(*op.regions) for name in block.arguments}
    defined.update(name for inner in inside for name in inner.results)
    return list({name: None for inner in inside for name in inner.operands if name not in defined})


class Dataflow:
    """A cautious graph of the whole module: a value may depend on fewer values than it lists, never on more.

    What is read from memory depends on nothing.
    """

    def __init__(self, functions: Mapping[str, Region]) -> None:
        self._ops = list(walk(*functions.values()))
        self._sources: defaultdict[str, set[str]] = defaultdict(set)
        for region in (*functions.values(), *(region for op in self._ops for region in op.regions)):
            blocks = {block.label: block for block in region}
            for op in (op for block in region for op in block.ops):
                for target, sources in _edges(op, blocks, functions):
                    self._sources[target].update(sources)

    def steering_values(self) -> set[str]:
        """The values that take part in an address, a mask or a decision."""
        return self._behind_operands(_ADDRESSING_OPERANDS | DECIDING_OPERANDS)

    def branches_on_data(self) -> bool:
        deciding = self._behind_operands(DECIDING_OPERANDS)
        return any(op.name in READS and deciding.intersection(op.results) for op in self._ops)

    def mark_pointers_read_as_integers(self) -> None:
        """An offset into a buffer has 51 bits. That is enough for an access, but a cast shows all 64."""
        read = self._behind_operands({"tt.ptr_to_int": slice(1)})
        makers = [op for op in self._ops if op.name in ("tt.addptr", "tt.int_to_ptr") and op.results[0] in read]
        if any(op.operand_types[-1].element == "i64" for op in makers):
            for op in makers:
                op.keeps_all_bits = True

    def depends_on_itself(self, name: str) -> bool:
        return name in self.behind(self._sources[name])

    def _behind_operands(self, chosen: Mapping[str, slice]) -> set[str]:
        return self.behind(name for op in self._ops if op.name in chosen for name in op.operands[chosen[op.name]])

    def behind(self, names: Iterable[str]) -> set[str]:
        """These values, and all that they depend on."""
        found, pending = set(), list(names)
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                pending += self._sources[name]
        return found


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
    elif op.name not in READS:
        yield from ((result, op.operands) for result in op.results)


def _pair(targets: list[str], *sources: list[str]) -> Iterator[tuple[str, list[str]]]:
    return ((target, names) for target, *names in zip(targets, *sources, strict=True))
