"""The tape: torch calls are recorded first and run later, when it is known which results are needed.

A dense value is either a CPU tensor, which is known while tracing, or a Node, which stands for a tensor on the device.
Its first dimension runs over the programs of a batch. Any dimension along which it does not vary may have size 1.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from ..errors import NotExecutable
from .plans import Cursor
from .schedule import schedule
from .steps import ANY_REGION, Kind, Lanes, Options, Pause, Rows, Segment, TapeStep
from .strips import strip_elements

HOST_ELEMENTS = 1 << 16  # larger results are left to the device, even if their operands are known
_SEGMENT_STEPS = 4096
_CONSTANT_BYTES = 8 << 20  # beyond this much, as in a long loop, only what is small is computed on the host
_SMALL_ELEMENTS = 256

Shape = tuple[int, ...]


class CannotUndo(Exception):
    """A tentative part of the trace needs the tape to run."""


class Node:
    """A tensor that the tape will compute. Once nothing refers to the Node, its tensor may be freed or overwritten."""

    __slots__ = ("__weakref__", "dtype", "is_used", "lanes", "memory", "origin", "register", "shape")

    def __init__(self, register: int, shape: Shape, dtype: torch.dtype) -> None:
        self.register = register
        self.shape = shape
        self.dtype = dtype
        self.memory: int | None = None  # the region of the arguments' memory that this is a view of
        self.lanes: Lanes | None = None  # what its rows stand for, if that is known
        self.origin: Any = None  # how it came about, for rules that can do better with that knowledge
        self.is_used = False


Dense = torch.Tensor | Node
WHOLE_BUFFER = "whole buffer"  # the origin of a Node that is all of an argument's storage, and so has no rows


class Tape:
    """A call is `rowwise` if each row of its result needs only that row of its operands, for any number of rows."""

    def __init__(self, cursor: Cursor, block_elements: int) -> None:
        self.options: Options = cursor.options
        self.inputs = [Node(register, (), torch.int8) for register in range(cursor.input_count)]
        self.shared: dict[Hashable, Dense] = {}  # nodes to make only once
        self.clock = 0  # while it stands still, no step has run and none that writes has been recorded
        self.effects = 0  # counts the recorded steps that cannot be dropped
        self.lanes: Lanes | None = None  # of the op that is being traced, if they are worth running in strips
        self._cursor = cursor
        self._block_elements = block_elements
        self._registers = itertools.count(cursor.input_count)
        self._steps: list[TapeStep] = []
        self._constants: dict[int, torch.Tensor] = {}
        self._constant_bytes = self._flushed_bytes = 0
        self._nodes = [weakref.ref(node) for node in self.inputs]
        self._views: defaultdict[int, list[weakref.ref[Node]]] = defaultdict(list)
        self._copied: list[tuple[weakref.ref[Node], int]] | None = None  # while tentative: views, and their regions

    @property
    def has_run(self) -> bool:
        return self._cursor.has_run

    def new_lanes(self, size: int) -> Lanes | None:
        options = self.options
        is_large = size > 1 and size * self._block_elements >= 2 * strip_elements(options)
        return Lanes(next(self._registers), size) if is_large and options.device.type == "cpu" else None

    def apply(
        self,
        function: Callable[..., Any],
        operands: Sequence[Dense],
        *parameters: Any,
        shape: Sequence[int],
        dtype: torch.dtype,
        kind: Kind = Kind.FRESH,
        rowwise: bool = False,
        reads: int | None = None,
    ) -> Dense:
        """`function(*operands, *parameters)`, which must return a new tensor of this shape and dtype.

        `reads` is the region of memory that it gathers from.
        """
        if Node not in map(type, operands) and self._fits_host(shape):
            known: torch.Tensor = function(*operands, *parameters)
            return known
        return self._record(kind, function, operands, parameters, tuple(shape), dtype, reads, rowwise)

    def view(
        self,
        function: Callable[..., torch.Tensor],
        operand: Dense,
        *parameters: Any,
        shape: Sequence[int],
        dtype: torch.dtype | None = None,
        memory: int | None = None,
        rowwise: bool = False,
    ) -> Dense:
        """Like `apply`, for a function whose result may share its operand's memory.

        A view of `memory` keeps the values of this moment: it is copied if that region is written while it is needed.
        """
        if not isinstance(operand, Node) and math.prod(shape) <= HOST_ELEMENTS:
            return function(operand, *parameters)
        region = operand.memory if memory is None and isinstance(operand, Node) else memory
        dtype = dtype or operand.dtype
        node = self._record(Kind.VIEW, function, [operand], parameters, tuple(shape), dtype, region, rowwise)
        if region is not None:
            node.memory, node.lanes = region, self.lanes if rowwise or memory is not None else None
            self._views[region].append(weakref.ref(node))
        return node

    def write(
        self,
        region: int,
        function: Callable[..., Any],
        operands: Sequence[Dense],
        *parameters: Any,
        shape: Sequence[int] = (),
        dtype: torch.dtype | None = None,
        kind: Kind = Kind.WRITE,
        rowwise: bool = False,
    ) -> Node:
        """Record a call that changes a region of memory through its first operand."""
        for written in list(self._views) if region == ANY_REGION else [region]:
            for reference in self._views.pop(written, ()):
                if node := reference():
                    self._copy_view(node, written)
        self.clock += 1
        self.effects += 1
        dtype = dtype or operands[0].dtype
        return self._record(kind, function, operands, parameters, tuple(shape), dtype, region, rowwise)

    def effect(
        self, function: Callable[..., None], operands: Sequence[Dense], *parameters: Any, rowwise: bool = False
    ) -> None:
        """Record a call that only checks or prints."""
        self.effects += 1
        self._record(Kind.EFFECT, function, operands, parameters, (), torch.int8, None, rowwise)

    def read(self, value: Dense) -> torch.Tensor:
        """Return the value on the host. For a Node this runs the tape and waits for the device."""
        if not isinstance(value, Node):
            return value
        if self.options.is_capturing and self._copied is None:
            raise NotExecutable("a CUDA graph capture, in which a branch or a loop cannot depend on data")
        answer = self._flush(watched=value.register)
        return torch.tensor(answer, dtype=value.dtype, device="cpu").view(value.shape)

    def pause(self, where: str, is_stuck: bool) -> None:
        """Let the launch's other batches run."""
        self._flush(pause=Pause(where, is_stuck))

    def checkpoint(self) -> None:
        """Keep a long loop from filling the host's memory with steps and constants."""
        if len(self._steps) > _SEGMENT_STEPS or self._constant_bytes - self._flushed_bytes > _CONSTANT_BYTES:
            self._flush()

    def finish(self) -> None:
        self._cursor.advance(lambda: schedule(self._steps, self._constants, self.options))

    @contextlib.contextmanager
    def tentatively(self) -> Iterator[None]:
        """If the block raises, what it recorded is forgotten. Nodes that it made must not be used after that."""
        outer, count, shared, clock = self._copied, len(self._steps), dict(self.shared), self.clock
        first, nodes = next(self._registers), len(self._nodes)
        copied = self._copied = []
        try:
            yield
        except Exception:
            del self._steps[count:], self._nodes[nodes:]
            for reference, region in copied:
                if node := reference():
                    node.register, node.memory = ~node.register, region
                    self._views[region].append(reference)
            for views in self._views.values():
                views[:] = [view for view in views if (node := view()) and node.register < first]
            self.shared, self.clock = shared, clock
            raise
        else:
            if outer is not None:
                outer += copied
        finally:
            self._copied = outer

    def _fits_host(self, shape: Sequence[int]) -> bool:
        count = math.prod(shape)
        is_small = self._constant_bytes < _CONSTANT_BYTES or count <= max(shape[0], _SMALL_ELEMENTS)
        return is_small and count <= HOST_ELEMENTS

    def _copy_view(self, node: Node, region: int) -> None:
        """The complement is a register of its own, whichever other views happen to be alive."""
        view, rows = node.register, _rows(node.lanes, [node], (node.register,), node.shape)
        self._steps.append(TapeStep(Kind.FRESH, torch.clone, (view,), (), ~view, node.shape, node.dtype, rows=rows))
        node.register, node.memory = ~view, None
        if self._copied is not None:
            self._copied.append((weakref.ref(node), region))

    def _flush(self, watched: int | None = None, pause: Pause | None = None) -> tuple[int, ...]:
        def segment() -> Segment:
            made = schedule(self._steps, self._constants, self.options, live, watched)
            made.pause = pause
            return made

        if self._copied is not None:
            raise CannotUndo
        nodes = list(filter(None, (reference() for reference in self._nodes)))
        live = {node.register for node in nodes}
        answer = self._cursor.advance(segment)
        self._steps, self._constants, self._nodes = [], {}, [weakref.ref(node) for node in nodes]
        for views in self._views.values():
            views[:] = [reference for reference in views if reference()]
        self._flushed_bytes = self._constant_bytes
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
        region: int | None,
        rowwise: bool,
    ) -> Node:
        inputs = []
        for operand in operands:
            if isinstance(operand, Node):
                operand.is_used = True
                inputs.append(operand.register)
            else:
                if id(operand) not in self._constants:
                    self._constants[id(operand)] = operand  # an address is far above any counted register
                    self._constant_bytes += operand.nbytes
                inputs.append(id(operand))
        node = Node(next(self._registers), shape, dtype)
        rows = _rows(self.lanes, operands, inputs, shape) if rowwise and self.lanes else None
        self._steps.append(
            TapeStep(kind, function, tuple(inputs), parameters, node.register, shape, dtype, region, None, rows)
        )
        self._nodes.append(weakref.ref(node))
        return node


def _rows(lanes: Lanes | None, operands: Sequence[Dense], registers: Sequence[int], shape: Shape) -> Rows | None:
    sliced = {
        register: operand.shape
        for register, operand in zip(registers, operands, strict=True)
        if operand.shape[0] > 1 and not (isinstance(operand, Node) and operand.origin is WHOLE_BUFFER)
    }
    if not lanes or not sliced or any(size[0] != lanes.size for size in sliced.values()):
        return None
    return Rows(lanes, tuple(sliced), max(math.prod(size[1:]) for size in (shape, *sliced.values())))
