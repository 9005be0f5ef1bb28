"""The tape: torch calls are recorded first and run later, when it is known which results are needed.

A dense value is either a CPU tensor, which is known while tracing, or a Node, which stands for a tensor on the device.
Its first dimension runs over the programs of a batch. Any dimension along which it does not vary may have size 1.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from .plans import Cursor
from .schedule import Kind, Segment, Step, schedule

HOST_ELEMENTS = 1 << 16  # larger results are left to the device, even if their operands are known
_SEGMENT_STEPS = 4096

Shape = tuple[int, ...]


class Node:
    """A tensor that the tape will compute. Once nothing refers to the Node, its tensor may be freed or overwritten."""

    __slots__ = ("__weakref__", "dtype", "is_used", "memory", "origin", "register", "shape")

    def __init__(self, register: int, shape: Shape, dtype: torch.dtype, memory: int | None = None) -> None:
        self.register = register
        self.shape = shape
        self.dtype = dtype
        self.memory = memory  # the region of the arguments' memory that this is a view of
        self.origin: Any = None  # how it came about, for rules that can do better with that knowledge
        self.is_used = False


Dense = torch.Tensor | Node


class Tape:
    def __init__(self, cursor: Cursor, inputs: int) -> None:
        self.inputs = [Node(register, (), torch.int8) for register in range(inputs)]
        self.shared: dict[Hashable, Dense] = {}  # nodes to make only once
        self.clock = 0  # while it stands still, no step has run and none that writes has been recorded
        self._cursor = cursor
        self._registers = itertools.count(inputs)
        self._steps: list[Step] = []
        self._constants: dict[int, torch.Tensor] = {}
        self._nodes = [weakref.ref(node) for node in self.inputs]
        self._views: defaultdict[int, list[weakref.ref[Node]]] = defaultdict(list)

    @property
    def has_run(self) -> bool:
        return self._cursor.has_run

    def apply(
        self,
        function: Callable[..., Any],
        operands: Sequence[Dense],
        *parameters: Any,
        shape: Sequence[int],
        dtype: torch.dtype,
        kind: Kind = Kind.FRESH,
    ) -> Dense:
        """`function(*operands, *parameters)`, which must return a new tensor of this shape and dtype."""
        if Node not in map(type, operands) and math.prod(shape) <= HOST_ELEMENTS:
            known: torch.Tensor = function(*operands, *parameters)
            return known
        return self._record(kind, function, operands, parameters, tuple(shape), dtype)

    def view(
        self,
        function: Callable[..., torch.Tensor],
        operand: Dense,
        *parameters: Any,
        shape: Sequence[int],
        dtype: torch.dtype | None = None,
        memory: int | None = None,
    ) -> Dense:
        """Like `apply`, for a function whose result may share its operand's memory.

        A view of `memory` keeps the values of this moment: it is copied if that region is written while it is needed.
        """
        if isinstance(operand, Node):
            memory = operand.memory if memory is None else memory
        elif math.prod(shape) <= HOST_ELEMENTS:
            return function(operand, *parameters)
        return self._record(Kind.VIEW, function, [operand], parameters, tuple(shape), dtype or operand.dtype, memory)

    def write(
        self,
        region: int,
        function: Callable[..., Any],
        operands: Sequence[Dense],
        *parameters: Any,
        shape: Sequence[int] = (),
        kind: Kind = Kind.WRITE,
    ) -> Node:
        """Record a call that changes a region of memory through its first operand."""
        for node in filter(None, (reference() for reference in self._views.pop(region, ()))):
            # The complement is a register of its own, whichever other views happen to be alive.
            self._steps.append(
                Step(Kind.FRESH, torch.clone, (node.register,), (), ~node.register, node.shape, node.dtype)
            )
            node.register, node.memory = ~node.register, None
        self.clock += 1
        return self._record(kind, function, operands, parameters, tuple(shape), operands[0].dtype, writes=region)

    def effect(self, function: Callable[..., None], operands: Sequence[Dense], *parameters: Any) -> None:
        """Record a call that only checks or prints."""
        self._record(Kind.EFFECT, function, operands, parameters, (), torch.int8)

    def read(self, value: Dense) -> torch.Tensor:
        """Return the value on the host. For a Node this runs the tape and waits for the device."""
        if not isinstance(value, Node):
            return value
        answer = self._flush(probe=value.register)
        return torch.tensor(answer, dtype=value.dtype, device="cpu").view(value.shape)

    def checkpoint(self) -> None:
        """Keep a long loop from filling the host's memory with steps."""
        if len(self._steps) > _SEGMENT_STEPS:
            self._flush()

    def finish(self) -> None:
        self._cursor.advance(lambda: schedule(self._steps, self._constants, self._cursor.device))

    def _flush(self, probe: int | None = None) -> tuple[int, ...]:
        def segment() -> Segment:
            return schedule(self._steps, self._constants, self._cursor.device, live, probe)

        nodes = list(filter(None, (reference() for reference in self._nodes)))
        live = {node.register for node in nodes}
        answer = self._cursor.advance(segment)
        self._steps, self._constants, self._nodes = [], {}, [weakref.ref(node) for node in nodes]
        for views in self._views.values():
            views[:] = [reference for reference in views if reference()]
        self.clock += 1
        return answer

    def _record(
        self,
        kind: Kind,
        function: Callable[..., Any],
        operands: Sequence[Dense],
        parameters: tuple[Any, ...],
        shape: Shape,
        dtype: torch.dtype,
        memory: int | None = None,
        writes: int | None = None,
    ) -> Node:
        inputs = []
        for operand in operands:
            if isinstance(operand, Node):
                operand.is_used = True
                inputs.append(operand.register)
            else:
                self._constants[id(operand)] = operand  # an address is far above any counted register
                inputs.append(id(operand))
        node = Node(next(self._registers), shape, dtype, memory)
        region = memory if writes is None else writes
        self._steps.append(Step(kind, function, tuple(inputs), parameters, node.register, shape, dtype, region))
        self._nodes.append(reference := weakref.ref(node))
        if memory is not None:
            self._views[memory].append(reference)
        return node
