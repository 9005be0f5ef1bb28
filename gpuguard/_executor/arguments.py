"""A launch's arguments: what a plan depends on, and what it is handed each time that it runs."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from .errors import NotExecutable
from .frontend.ttir import Call, leaves
from .program import Program
from .runtime.tape import Tape
from .scalars.constants import scalar, wrap
from .tracing.values import Buffer, Pointer, Value

CPU = torch.device("cpu")


def flatten(call: Call) -> tuple[list[Any], list[tuple[str, Any]]]:
    """Return the constexprs, and a name and a value for each parameter of the IR's function."""
    names, constants, variables = list(call.arguments), [], []
    for path, kind, value in leaves(call.types, call.arguments.values()):
        if kind == "constexpr":
            constants.append(value)
        elif kind.startswith("tensordesc"):
            variables += [(names[path[0]], part) for part in _descriptor_parts(value)]
        else:
            variables.append((names[path[0]], value))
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
        self._names = [name for name, _ in variables]
        self.inputs: list[Any] = []
        self._facts: list[Any] = []  # for a tensor, its offset and its storage's size, in bytes
        spans: list[tuple[int, int, int]] = []
        for (name, value), kind, steers in zip(variables, program.parameters, program.steers, strict=True):
            if kind.is_pointer:
                tensor = value if isinstance(value, torch.Tensor) else _unwrapped(name, value)
                value = tensor.untyped_storage()
                size = value.nbytes()
                self._facts.append((tensor.storage_offset() * tensor.element_size(), size))
                if size:
                    spans.append((value.data_ptr(), size, len(self.inputs)))
            else:
                is_float = kind.dtype.is_floating_point
                value = float(value) if is_float else wrap(value, kind.dtype)
                self._facts.append((value.hex() if is_float else value) if steers else None)
            self.inputs.append(value)
        self.device = self._common_device([position for _, _, position in spans])
        self._regions = _overlapping(spans)
        self.key: Hashable = (self.device, _stream(self.device), *self._facts, *self._regions.items())

    def values(self, tape: Tape) -> list[Value]:
        """The arguments as a trace sees them."""
        return [self._value(tape, position) for position in range(len(self.inputs))]

    def _value(self, tape: Tape, position: int) -> Value:
        kind, facts, source = self._program.parameters[position], self._facts[position], tape.inputs[position]
        if kind.is_pointer:
            offset, size = facts
            buffer = Buffer(self._names[position], source, size, self._regions.get(position, position))
            return Pointer((buffer,), scalar(offset // kind.dtype.itemsize, torch.int64))
        if facts is not None:
            return scalar(self.inputs[position], kind.dtype)
        return tape.apply(scalar, [source], kind.dtype, self.device, shape=(1,), dtype=kind.dtype)

    def _common_device(self, positions: list[int]) -> torch.device:
        devices: set[torch.device] = {self.inputs[position].device for position in positions}
        if len(devices) > 1:
            for position in positions:
                storage = self.inputs[position]
                if storage.device == CPU and not storage.is_pinned():
                    raise ValueError(
                        f"Pointer argument {self._names[position]} cannot be accessed from Triton (cpu tensor?)"
                    )
            raise NotExecutable(f"tensors on several devices ({', '.join(sorted(map(str, devices)))})")
        device = devices.pop() if devices else CPU
        if device.type == "meta":
            raise NotExecutable("tensors on the meta device, which hold no data")
        return device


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


def _stream(device: torch.device) -> int | None:
    """A plan's constants are uploaded without waiting, so only their own stream may use them."""
    if device.type != "cuda":
        return None
    if torch.cuda.is_current_stream_capturing():
        raise NotExecutable("a CUDA graph capture, which would outlive the launch's temporary tensors")
    return int(torch.cuda.current_stream(device).cuda_stream)
