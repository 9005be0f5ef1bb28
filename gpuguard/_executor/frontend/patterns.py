"""Recognising groups of ops that torch does in one. The ops stay in place: the tape drops those that go unused."""

from __future__ import annotations

from .ir import Op, Region, walk

SOFTMAX = "gpuguard.softmax"  # its operands are the input, and then the numerator and the denominator


def sole_op(reduction: Op) -> Op | None:
    """The op of a combiner that is `return op(a, b)`."""
    block = reduction.regions[0][0]
    if len(reduction.operands) != 1 or len(block.ops) != 2:
        return None
    inner, end = block.ops
    return inner if sorted(inner.operands) == sorted(block.arguments) and end.operands == inner.results else None


def mark_softmaxes(function: Region) -> None:
    """Find `e / sum(e)` where `e = exp(x - max(x))`."""
    makers: dict[str, Op] = {}
    for op in walk(function):
        makers.update(dict.fromkeys(op.results, op))
        if op.name != "arith.divf":
            continue
        numerator, denominator = op.operands
        exponential, axis = makers.get(numerator), _reduced_axis(makers, numerator, denominator, "arith.addf")
        shifted = makers.get(exponential.operands[0]) if exponential and exponential.name == "math.exp" else None
        if axis is not None and shifted and shifted.name == "arith.subf":
            source, peak = shifted.operands
            if _reduced_axis(makers, source, peak, "arith.maxnumf") == axis:
                op.name, op.operands, op.attributes = SOFTMAX, [source, *op.operands], {"axis": axis}


def _reduced_axis(makers: dict[str, Op], source: str, spread: str, combiner: str) -> int | None:
    """The axis along which `source` was reduced and then broadcast again, if that is what `spread` is."""
    op = makers.get(spread)
    if op and op.name == "tt.broadcast":
        op = makers.get(op.operands[0])
    if not op or op.name not in ("tt.splat", "tt.expand_dims"):
        return None
    reduction = makers.get(op.operands[0])
    if not reduction or reduction.name != "tt.reduce" or reduction.operands != [source]:
        return None
    inner, axis = sole_op(reduction), int(reduction.attributes["axis"])
    return axis if inner and inner.name == combiner and op.attributes.get("axis", 0) == axis else None
