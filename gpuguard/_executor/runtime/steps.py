"""Recorded torch calls, and running them."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

_RUNS_BEFORE_COMPILING = 16
ANY_REGION = -1  # of memory: an address that was made from an integer may lie anywhere


class Options(NamedTuple):
    """How one launch runs its steps."""

    device: torch.device
    batch_elements: int  # the most that a temporary should hold
    rewrites: bool
    is_capturing: bool  # a CUDA graph


class Kind(enum.Enum):
    FRESH = enum.auto()  # returns a new tensor
    POINTWISE = enum.auto()  # likewise, and takes `out=`, which may be one of its operands
    CONTIGUOUS = enum.auto()  # returns a new tensor, and takes a contiguous `out=` apart from its operands
    VIEW = enum.auto()  # may return the memory of its operand
    COPY = enum.auto()  # copies its second operand to its first: a view of distinct elements of an argument
    WRITE = enum.auto()  # changes memory in some other way
    EFFECT = enum.auto()  # checks or prints


ALLOCATING = (Kind.FRESH, Kind.POINTWISE, Kind.CONTIGUOUS)
WRITING = (Kind.COPY, Kind.WRITE)


class Lanes(NamedTuple):
    """Names a list of programs, or of independent rounds of a loop, whose order among themselves is free."""

    serial: int
    size: int


class Rows(NamedTuple):
    """Says that a step can be run on any slice of the first dimension, which runs over these lanes."""

    lanes: Lanes
    sliced: tuple[int, ...]  # the registers that have a row for each lane
    width: int  # the most elements in one row of its operands and result


class TapeStep(NamedTuple):
    kind: Kind
    function: Callable[..., Any]
    inputs: tuple[int, ...]  # registers
    parameters: tuple[Any, ...]
    output: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    region: int | None = None  # of the memory that it views, gathers from or writes
    into: int | None = None  # the register to pass as `out=`
    rows: Rows | None = None

    @property
    def needs(self) -> tuple[int, ...]:
        return self.inputs if self.into is None else (*self.inputs, self.into)

    def renamed(self, registers: Mapping[int, int]) -> TapeStep:
        """The step with other registers for some of its operands."""
        if registers.keys().isdisjoint(self.needs):
            return self
        inputs = tuple(registers.get(register, register) for register in self.inputs)
        into = None if self.into is None else registers.get(self.into, self.into)
        rows = self.rows and self.rows._replace(sliced=tuple(registers.get(each, each) for each in self.rows.sliced))
        return self._replace(inputs=inputs, into=into, rows=rows)


class Pause(NamedTuple):
    """A program waits for another."""

    where: str
    is_stuck: bool  # it has found nothing new since its last pause


@dataclass(eq=False)
class Segment:
    """Steps that run without a look at the data, up to the end of the kernel or to a look at `watched`."""

    calls: list[tuple[TapeStep, list[int]]]  # each with the registers to free after it
    constants: dict[int, torch.Tensor]
    live: set[int] | None = None  # the registers that later segments may need; None ends the kernel
    watched: int | None = None
    pause: Pause | None = None
    branches: dict[tuple[int, ...], Segment] = field(default_factory=dict)  # what came next, by the watched value
    _runs: int = 0
    _function: Callable[..., None] | None = None

    def run(self, registers: dict[int, Any]) -> tuple[int, ...]:
        registers.update(self.constants)
        fetch = registers.__getitem__
        for (_, function, inputs, parameters, output, _, _, _, into, _), dead in self.calls:
            if into is None:
                registers[output] = function(*map(fetch, inputs), *parameters)
            else:
                registers[output] = function(*map(fetch, inputs), *parameters, out=registers[into])
            for register in dead:
                del registers[register]
        if self.live:
            for register in registers.keys() - self.live:
                del registers[register]
        return () if self.watched is None else tuple(registers[self.watched].flatten().tolist())

    def run_alone(self, inputs: Sequence[Any]) -> None:
        """Run a segment that is the whole kernel."""
        if self._function:
            return self._function(*inputs)
        self._runs += 1
        if self._runs == _RUNS_BEFORE_COMPILING:
            self._function = self._as_function(len(inputs))
        self.run(dict(enumerate(inputs)))
        return None

    def _as_function(self, input_count: int) -> Callable[..., None]:
        """The same calls as Python code, with variables for registers. Its text holds only names that are made here."""
        scope: dict[str, Any] = {}

        def name_of(value: Any) -> str:
            scope[name := f"c{len(scope)}"] = value
            return name

        names = {register: f"r{register}" for register in range(input_count)}
        lines = [f"def run({', '.join(names.values())}):"]
        names |= {register: name_of(value) for register, value in self.constants.items()}
        for index, (step, dead) in enumerate(self.calls):
            arguments = [*(names[register] for register in step.inputs), *map(name_of, step.parameters)]
            arguments += [] if step.into is None else [f"out={names[step.into]}"]
            names[step.output] = f"t{index}"
            lines.append(f"t{index} = {name_of(step.function)}({', '.join(arguments)})")
            lines += [f"del {names[register]}" for register in dead if register not in self.constants]
        exec("\n    ".join([*lines, "return"]), scope)
        function: Callable[..., None] = scope["run"]
        return function


def with_lifetimes(steps: list[TapeStep], live: set[int]) -> list[tuple[TapeStep, list[int]]]:
    """Each step with the registers that nothing needs after it."""
    last_use = {register: index for index, step in enumerate(steps) for register in (step.output, *step.needs)}
    calls: list[tuple[TapeStep, list[int]]] = [(step, []) for step in steps]
    for register, index in last_use.items():
        if register not in live:
            calls[index][1].append(register)
    return calls
