"""Finding the loops whose rounds need not wait for each other's values, and so can run as one batch."""

from collections import defaultdict
from typing import NamedTuple

from .dataflow import free_values
from .ir import Op, Region, largest_block, walk

_ORDERED = {"scf.while", "tt.atomic_cas", "tt.atomic_load", "tt.atomic_poll", "tt.atomic_store", "tt.call", "tt.print"}
_SUMS = {"arith.addf": "arith.addf", "arith.subf": "arith.addf", "arith.addi": "arith.addi", "arith.subi": "arith.addi"}
_EXTREMES = {"arith.maximumf", "arith.minimumf", "arith.maxnumf", "arith.minnumf", "arith.maxsi", "arith.minsi"}
_FOLDABLE = {"f32", "f64", "i8", "i16", "i32", "i64"}  # a half-precision sum would round differently in another order


class Stepping(NamedTuple):
    """A carried integer or pointer to which each round adds the same value, if any."""

    increment: str | None


class Folding(NamedTuple):
    """A carried value that each round only adds to, or raises, and otherwise does not look at."""

    combiner: str


class Recurrences(NamedTuple):
    carried: list[Stepping | Folding]
    free: list[str]  # the values from outside that the body uses
    block_elements: int
    has_products: bool


def mark_recurrences(function: Region) -> None:
    """Set the attribute `recurrences` on those loops. Whether their rounds meet in memory is found while tracing."""
    for loop in (op for op in walk(function) if op.name == "scf.for"):
        body, inside, free = loop.regions[0][0], list(walk(*loop.regions)), free_values(loop)
        if any(op.name in _ORDERED or op.attributes.get("isVolatile") for op in inside):
            continue
        users: defaultdict[str, list[Op]] = defaultdict(list)
        for op in inside:
            for name in op.operands:
                users[name].append(op)
        pairs = zip(body.arguments[1:], body.ops[-1].operands, loop.result_types, strict=True)
        carried = [
            _stepping(argument, passed, body.ops, free)
            or (kind.element in _FOLDABLE and not kind.is_pointer and _folding(argument, passed, users, body.ops))
            for argument, passed, kind in pairs
        ]
        if all(carried):
            has_products = any(op.name == "tt.dot" for op in inside)
            loop.attributes["recurrences"] = Recurrences(carried, free, largest_block(inside), has_products)  # type: ignore[arg-type]


def _stepping(argument: str, passed: str, ops: list[Op], free: list[str]) -> Stepping | None:
    if passed == argument:
        return Stepping(None)
    maker = next((op for op in ops if op.results == [passed]), None)
    if maker and maker.name in ("tt.addptr", "arith.addi") and argument in maker.operands and not maker.keeps_all_bits:
        other = maker.operands[maker.operands[0] == argument]
        is_plain = maker.type.is_pointer == (maker.name == "tt.addptr") and maker.operand_types[1].element != "i1"
        if other in free and is_plain and (maker.name == "arith.addi" or maker.operands[0] == argument):
            return Stepping(other)
    return None


def _folding(argument: str, passed: str, users: dict[str, list[Op]], ops: list[Op]) -> Folding | None:
    """Follow the value through ops of one kind, each its only user, to its own place in the yield."""
    name, combiners = argument, set()
    while len(users[name]) == 1 and name != passed:
        (op,) = users[name]
        if op not in ops:
            return None
        if op.name == "tt.dot" and op.operands[2] == name:
            combiners.add("arith.addf" if op.type.dtype.is_floating_point else "arith.addi")
        elif op.name in _SUMS and (op.operands[0] == name or "add" in op.name):
            combiners.add(_SUMS[op.name])
        elif op.name in _EXTREMES:
            combiners.add(op.name)
        else:
            return None
        name = op.results[0]
    return Folding(combiners.pop()) if name == passed and len(users[name]) == 1 and len(combiners) == 1 else None
