"""A launch's arguments: what a plan depends on, and what it is handed each time that it runs."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch

from .errors import NotExecutable
from .program import Program
from .runtime.tape import Tape
from .scalars.constants import scalar, wrap
from .tracing.values import Buffer, Pointer, Value

CPU = torch.device("cpu")


def flatten(arguments: Iterable[tuple[str, Any]], types: Sequence[Any]) -> tuple[list[Any], list[tuple[str, Any]]]:
    """Return the constexprs, and a name and a value for each parameter of the IR's function."""
    constants, variables = [], []
    for argument, kind in zip(arguments, types, strict=True):
        if kind == "constexpr":
            constants.append(argument[1])
        elif isinstance(kind, tuple):
            inner = flatten([(argument[0], member) for member in argument[1]], kind)
            constants += inner[0]
            variables += inner[1]
        elif "tensordesc" in kind:
            variables += [(argument[0], part) for part in _descriptor_parts(argument[1])]
        else:
            variables.append(argument)
    return constants, variables


def _descriptor_parts(descriptor: Any) -> list[Any]:
    """What Triton's launcher passes for a descriptor on a card without hardware for them."""
    flags = [descriptor.padding == "nan"] if hasattr(descriptor, "padding") else []
    if hasattr(descriptor, "round_f32_to_tf32"):
        flags.append(descriptor.round_f32_to_tf32)
    layout = [*descriptor.shape, *descriptor.strides]
    return [descriptor.base, *layout, *flags, *layout]


class Arguments:
    """`inputs` holds each tensor's storage and each scalar. Launches with equal `key`s can share a plan."""

    def __init__(self, program: Program, variables: list[tuple[str, Any]]) -> None:
        if len(variables) != len(program.parameters):
            raise NotExecutable("this Triton release's way of passing arguments")
        self._program = program
        self._variables = variables
        self.inputs: list[Any] = []
        self._facts: list[Any] = []  # for a tensor, its offset and its storage's size, in bytes
        spans: list[tuple[int, int, int]] = []
        devices = set()
        for (name, value), kind, steers in zip(variables, program.parameters, program.steers, strict=True):
            if kind.is_pointer:
                tensor = value if isinstance(value, torch.Tensor) else _unwrapped(name, value)
                value = tensor.untyped_storage()
                size = value.nbytes()
                self._facts.append((tensor.storage_offset() * tensor.element_size(), size))
                if size:
                    spans.append((value.data_ptr(), size, len(self.inputs)))
                    devices.add(value.device)
            elif kind.dtype.is_floating_point:
                value = float(value)
                self._facts.append(value.hex() if steers else None)
            else:
                value = wrap(value, kind.dtype)
                self._facts.append(value if steers else None)
            self.inputs.append(value)
        self.device: torch.device = devices.pop() if len(devices) == 1 else self._without_common_device(spans)
        device_type = self.device.type
        if device_type == "meta":
            raise NotExecutable("tensors on the meta device, which hold no data")
        self.is_on_cpu = device_type == "cpu"
        self._regions = _overlapping(spans)
        self.key: Hashable = (
            self.device,
            device_type == "cuda" and _stream(self.device),
            *self._facts,
            *self._regions.items(),
        )

    def values(self, tape: Tape) -> list[Value]:
        """The arguments as a trace sees them."""
        return [self._value(tape, position) for position in range(len(self.inputs))]

    def _value(self, tape: Tape, position: int) -> Value:
        kind, facts, source = self._program.parameters[position], self._facts[position], tape.inputs[position]
        if kind.is_pointer:
            offset, size = facts
            buffer = Buffer(self._variables[position][0], source, size, self._regions.get(position, position))
            return Pointer((buffer,), scalar(offset // kind.dtype.itemsize, torch.int64))
        if facts is not None:
            return scalar(self.inputs[position], kind.dtype)
        return tape.apply(scalar, [source], kind.dtype, self.device, shape=(1,), dtype=kind.dtype)

    def _without_common_device(self, spans: list[tuple[int, int, int]]) -> torch.device:
        storages = {self._variables[position][0]: self.inputs[position] for _, _, position in spans}
        for name, storage in storages.items():
            if storage.device == CPU and not storage.is_pinned():
                raise ValueError(f"Pointer argument {name} cannot be accessed from Triton (cpu tensor?)")
        if storages:
            devices = sorted({str(storage.device) for storage in storages.values()})
            raise NotExecutable(f"tensors on several devices ({', '.join(devices)})")
        return CPU  # no argument has any memory


def _unwrapped(name: str, value: Any) -> torch.Tensor:
    base = getattr(value, "base", None)  # of triton.reinterpret
    if not isinstance(base, torch.Tensor):
        raise NotExecutable(f"the pointer argument {name}, which is a {type(value).__name__} and not a tensor")
    return base


def _overlapping(spans: list[tuple[int, int, int]]) -> dict[int, int]:
    """Map each argument that shares memory with another to the position that stands for them all."""
    regions, first, end = {}, 0, 0
    for start, size, position in sorted(spans):
        if start < end:
            regions[position] = first
        else:
            first = position
        end = max(end, start + size)
    return dict(sorted(regions.items())) if regions else regions


def _stream(device: torch.device) -> int:
    """A plan's constants are uploaded without waiting, so only their own stream may use them."""
    if torch.cuda.is_current_stream_capturing():
        raise NotExecutable("a CUDA graph capture, which would outlive the launch's temporary tensors")
    return int(torch.cuda.current_stream(device).cuda_stream)
