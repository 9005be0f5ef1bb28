"""Giving steps an `out=`: the memory that their result is stored to, or a temporary that is no longer needed."""

import math
from collections import Counter
from collections.abc import Container

import torch

from .steps import ALLOCATING, WRITING, Kind, TapeStep


def compute_into_targets(steps: list[TapeStep], constants: Container[int], live: set[int]) -> list[TapeStep]:
    """Turn `t = f(a, b); target.copy_(t)` into `f(a, b, out=target)`."""
    uses = Counter(register for step in steps for register in step.inputs)
    made = {step.output: step for step in steps}
    movable: dict[int, TapeStep] = {}  # since the last write, so their operands still hold the same values
    result = dict(made)
    for step in steps:
        if step.kind in (Kind.POINTWISE, Kind.CONTIGUOUS) and uses[step.output] == 1 and step.output not in live:
            movable[step.output] = step
        elif step.kind is Kind.COPY and (source := movable.get(step.inputs[1])):
            target = made[step.inputs[0]]
            operands = [made.get(register) for register in source.inputs if register not in constants]
            if _fits(source, target) and all(_is_spared(operand, source, target, step.region) for operand in operands):
                del result[source.output]
                result[step.output] = _storing(source, step)
        if step.kind in WRITING:
            movable.clear()
    return list(result.values())


def _storing(source: TapeStep, copy: TapeStep) -> TapeStep:
    rows, target = None, copy.inputs[0]
    if source.rows and copy.rows:
        rows = source.rows._replace(lanes=copy.rows.lanes, sliced=(*source.rows.sliced, target))
    return source._replace(kind=Kind.WRITE, output=copy.output, region=copy.region, into=target, rows=rows)


def _fits(source: TapeStep, target: TapeStep) -> bool:
    sizes, strides = target.parameters[:2]
    is_contiguous = all(size == 1 or strides[at] == math.prod(sizes[at + 1 :]) for at, size in enumerate(sizes))
    return source.shape == target.shape and (source.kind is Kind.POINTWISE or is_contiguous)


def _is_spared(operand: TapeStep | None, source: TapeStep, target: TapeStep, region: int | None) -> bool:
    """Is no element of the operand overwritten before it is read?"""
    if operand is None:  # an earlier segment made it, and it may be any view
        return False
    if operand.kind is not Kind.VIEW or operand.region != region:
        return True
    return source.kind is Kind.POINTWISE and (operand.inputs, operand.parameters) == (target.inputs, target.parameters)


def reuse_temporaries(steps: list[TapeStep], live: set[int]) -> list[TapeStep]:
    """Let a pointwise step overwrite an operand that nothing needs after it."""
    owner: dict[int, int] = {}  # of each view's memory
    needed_until: dict[int, int] = {}
    for index, step in enumerate(steps):
        if step.kind is Kind.VIEW:
            owner[step.output] = owner.get(step.inputs[0], step.inputs[0])
        for register in step.inputs:
            needed_until[owner.get(register, register)] = index
    kept = {owner.get(register, register) for register in live}
    temporaries: dict[int, tuple[tuple[int, ...], torch.dtype]] = {}
    result = []
    for index, step in enumerate(steps):
        if step.kind is Kind.POINTWISE and step.into is None:
            viewed = [owner.get(register) for register in step.inputs]
            for register in step.inputs:
                fits = temporaries.get(register) == (step.shape, step.dtype)
                if fits and needed_until[register] == index and register not in viewed:
                    step = step._replace(into=register)
                    break
        if step.kind in ALLOCATING and step.output not in kept:
            temporaries[step.output] = (step.shape, step.dtype)
        result.append(step)
    return result
