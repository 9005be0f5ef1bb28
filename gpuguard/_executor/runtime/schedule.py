"""From recorded steps to the calls that are worth making: no dead work, few temporaries, and none kept too long."""

from __future__ import annotations

import enum
import math
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch


class Kind(enum.Enum):
    FRESH = enum.auto()  # returns a new tensor
    POINTWISE = enum.auto()  # likewise, and takes `out=`, which may be one of its operands
    CONTIGUOUS = enum.auto()  # returns a new tensor, and takes a contiguous `out=` apart from its operands
    VIEW = enum.auto()  # may return the memory of its operand
    COPY = enum.auto()  # copies its second operand to its first: an `accesses.view` of distinct elements
    WRITE = enum.auto()  # changes memory in some other way
    EFFECT = enum.auto()  # checks or prints


class Step(NamedTuple):
    kind: Kind
    function: Callable[..., Any]
    inputs: tuple[int, ...]  # registers
    parameters: tuple[Any, ...]
    output: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    region: int | None = None  # of the memory that it views or writes
    into: int | None = None  # the register to pass as `out=`


@dataclass(eq=False)
class Segment:
    """Steps that run without a look at the data, up to the end of the kernel or to a look at `probe`."""

    calls: list[tuple[Step, list[int]]]  # each with the registers to free after it
    constants: dict[int, torch.Tensor]
    live: set[int] | None = None  # the registers that later segments may need; None ends the kernel
    probe: int | None = None
    branches: dict[tuple[int, ...], Segment] = field(default_factory=dict)  # what came next, by the probe's value

    def run(self, registers: dict[int, Any]) -> tuple[int, ...]:
        registers.update(self.constants)
        fetch = registers.__getitem__
        for (_, function, inputs, parameters, output, _, _, _, into), dead in self.calls:
            if into is None:
                registers[output] = function(*map(fetch, inputs), *parameters)
            else:
                registers[output] = function(*map(fetch, inputs), *parameters, out=registers[into])
            for register in dead:
                del registers[register]
        if self.live:
            for register in registers.keys() - self.live:
                del registers[register]
        return () if self.probe is None else tuple(registers[self.probe].flatten().tolist())


def schedule(
    steps: list[Step],
    constants: dict[int, torch.Tensor],
    device: torch.device,
    needed_later: set[int] | None = None,
    probe: int | None = None,
) -> Segment:
    live = needed_later or set()
    steps = _reuse_temporaries(_compute_into_targets(_drop_dead(steps, live), constants, live), live)
    last_use = {register: index for index, step in enumerate(steps) for register in (step.output, *_needs(step))}
    calls: list[tuple[Step, list[int]]] = [(step, []) for step in steps]
    for register, index in last_use.items():
        if register not in live:
            calls[index][1].append(register)
    uploaded = {key: value.to(device, non_blocking=True) for key, value in constants.items() if key in last_use}
    return Segment(calls, uploaded, needed_later, probe)


def _needs(step: Step) -> tuple[int, ...]:
    return step.inputs if step.into is None else (*step.inputs, step.into)


def _drop_dead(steps: list[Step], live: set[int]) -> list[Step]:
    needed, kept = set(live), []
    for step in reversed(steps):
        if step.output in needed or step.kind in (Kind.COPY, Kind.WRITE, Kind.EFFECT):
            needed.update(step.inputs)
            kept.append(step)
    return kept[::-1]


def _compute_into_targets(steps: list[Step], constants: Container[int], live: set[int]) -> list[Step]:
    """Turn `t = f(a, b); target.copy_(t)` into `f(a, b, out=target)`."""
    uses = Counter(register for step in steps for register in step.inputs)
    made = {step.output: step for step in steps}
    movable: dict[int, Step] = {}  # since the last write, so their operands still hold the same values
    result = dict(made)
    for step in steps:
        if step.kind in (Kind.POINTWISE, Kind.CONTIGUOUS) and uses[step.output] == 1 and step.output not in live:
            movable[step.output] = step
        elif step.kind is Kind.COPY and (source := movable.get(step.inputs[1])):
            target = made[step.inputs[0]]
            operands = [made.get(register) for register in source.inputs if register not in constants]
            if _fits(source, target) and all(_is_spared(operand, source, target, step.region) for operand in operands):
                del result[source.output]
                result[step.output] = source._replace(kind=Kind.WRITE, output=step.output, into=target.output)
        if step.kind in (Kind.COPY, Kind.WRITE):
            movable.clear()
    return list(result.values())


def _fits(source: Step, target: Step) -> bool:
    _, sizes, strides, _ = target.parameters
    is_contiguous = all(size == 1 or strides[at] == math.prod(sizes[at + 1 :]) for at, size in enumerate(sizes))
    return source.shape == target.shape and (source.kind is Kind.POINTWISE or is_contiguous)


def _is_spared(operand: Step | None, source: Step, target: Step, region: int | None) -> bool:
    """Is no element of the operand overwritten before it is read?"""
    if operand is None:  # an earlier segment made it, and it may be any view
        return False
    if operand.kind is not Kind.VIEW or operand.region != region:
        return True
    return source.kind is Kind.POINTWISE and (operand.inputs, operand.parameters) == (target.inputs, target.parameters)


def _reuse_temporaries(steps: list[Step], live: set[int]) -> list[Step]:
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
        if step.kind is Kind.POINTWISE:
            viewed = [owner.get(register) for register in step.inputs]
            for register in step.inputs:
                fits = temporaries.get(register) == (step.shape, step.dtype)
                if fits and needed_until[register] == index and register not in viewed:
                    step = step._replace(into=register)
                    break
        if step.kind in (Kind.FRESH, Kind.POINTWISE, Kind.CONTIGUOUS) and step.output not in kept:
            temporaries[step.output] = (step.shape, step.dtype)
        result.append(step)
    return result
