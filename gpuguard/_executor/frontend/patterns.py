"""Recognising groups of ops that torch does in one. The ops stay in place: the tape drops those that go unused."""

from dataclasses import replace

from .ir import Op, Region, blocks_of, walk

SOFTMAX = "gpuguard.softmax"  # its operands are the input, and then the numerator and the denominator
SIGMOID = "gpuguard.sigmoid"
SILU = "gpuguard.silu"


def sole_op(reduction: Op) -> Op | None:
    """The op of a combiner that is `return op(a, b)`."""
    block = reduction.regions[0][0]
    if len(reduction.operands) != 1 or len(block.ops) != 2:
        return None
    inner, end = block.ops
    return inner if sorted(inner.operands) == sorted(block.arguments) and end.operands == inner.results else None


def mark_fused_ops(function: Region) -> None:
    makers: dict[str, Op] = {}
    for op in walk(function):
        makers.update(dict.fromkeys(op.results, op))
        if op.name == "arith.divf":
            _mark_softmax(makers, op)
        if op.name in ("arith.divf", "arith.mulf") and op.type.element in ("f32", "f64"):
            _mark_sigmoid(makers, op)


def _mark_softmax(makers: dict[str, Op], op: Op) -> None:
    """Find `e / sum(e)` where `e = exp(x - max(x))`."""
    numerator, denominator = op.operands
    axis = _reduced_axis(makers, numerator, denominator, "arith.addf")
    shifted = _operands(makers, _operands(makers, numerator, "math.exp")[:1], "arith.subf")
    if axis is not None and shifted and _reduced_axis(makers, shifted[0], shifted[1], "arith.maxnumf") == axis:
        op.name, op.operands, op.attributes = SOFTMAX, [shifted[0], *op.operands], {"axis": axis}


def _mark_sigmoid(makers: dict[str, Op], op: Op) -> None:
    """Find `1 / (1 + exp(-x))`, and `x` times that."""
    if op.name == "arith.mulf":
        for x, other in (op.operands, op.operands[::-1]):
            if _operands(makers, other, SIGMOID) == [x]:
                op.name, op.operands = SILU, [x]
        return
    terms = [name for name in _operands(makers, op.operands[1], "arith.addf") if not _is_number(makers, name, 1)]
    exponent = _operands(makers, terms, "math.exp") if len(terms) == 1 else []
    difference = _operands(makers, exponent, "arith.subf")
    negated = difference[1:] if difference and _is_number(makers, difference[0], 0) else []
    if negated := negated or _operands(makers, exponent, "arith.negf"):
        if _is_number(makers, op.operands[0], 1):
            op.name, op.operands = SIGMOID, negated
        elif op.operands[:1] == negated:
            op.name, op.operands = SILU, negated


def _operands(makers: dict[str, Op], value: str | list[str], name: str) -> list[str]:
    """Those of the op that made the value, if it has this name. A list stands for its first value, if it has one."""
    op = makers.get(value if isinstance(value, str) else value[0]) if value else None
    return op.operands if op and op.name == name else []


def _is_number(makers: dict[str, Op], value: str, number: float) -> bool:
    op = makers.get(value)
    return op is not None and op.name == "arith.constant" and op.attributes["value"] == number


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


def split_inline_assembly(function: Region) -> None:
    """Give each result of a piece of inline PTX an op of its own, as all elementwise ops have one result."""
    for block in list(blocks_of(function)):
        block.ops = [part for op in block.ops for part in _by_result(op)]


def _by_result(op: Op) -> list[Op]:
    if op.name != "tt.elementwise_inline_asm" or len(op.results) < 2:
        return [op]
    shared = {**op.attributes, "outputs": op.result_types}
    return [
        replace(op, results=[name], result_types=[kind], attributes={**shared, "output": position})
        for position, (name, kind) in enumerate(zip(op.results, op.result_types, strict=True))
    ]
