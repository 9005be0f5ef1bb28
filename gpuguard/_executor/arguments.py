"""A launch's arguments: what a plan depends on, and what it is handed each time that it runs."""

import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from .errors import NotExecutable
from .runtime import accesses, addresses
from .runtime.tape import Tape
from .scalars.constants import scalar, shared_scalar, wrap
from .tracing.values import Buffer, Pointer, Value

CPU = torch.device("cpu")
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class Variable(NamedTuple):
    """An argument that is not a constexpr, or a member of one."""

    name: str
    kind: str  # as Triton names its type
    value: Any


class Parameter(NamedTuple):
    """A parameter of the IR's function."""

    name: str
    kind: str
    dtype: torch.dtype
    is_pointer: bool
    steers: bool  # does its value decide an address, a mask or a branch?


def flatten(arguments: Iterable[tuple[str, Any]], types: Sequence[Any]) -> tuple[list[Any], list[Variable]]:
    """Return the constexprs, and a variable for each parameter of the IR's function."""
    constants, variables = [], []
    for (name, value), kind in zip(arguments, types, strict=True):
        if kind == "constexpr":
            constants.append(value)
        elif isinstance(kind, tuple):
            inner = flatten([(name, member) for member in value], kind)
            constants += inner[0]
            variables += inner[1]
        elif "tensordesc" in kind:
            variables += [Variable(name, kind, part) for part in _descriptor_parts(value)]
        else:
            variables.append(Variable(name, kind, value))
    return constants, variables


def _descriptor_parts(descriptor: Any) -> list[Any]:
    """What Triton's launcher passes for a descriptor on a GPU without hardware for them."""
    flags = [descriptor.padding == "nan"] if hasattr(descriptor, "padding") else []
    if hasattr(descriptor, "round_f32_to_tf32"):
        flags.append(descriptor.round_f32_to_tf32)
    layout = [*descriptor.shape, *descriptor.strides]
    return [descriptor.base, *layout, *flags, *layout]


class Arguments:
    """`inputs` holds each scalar, and for each pointer a tensor of its dtype in its storage.

    Launches with equal `key`s can share a plan.
    """

    def __init__(self, parameters: Sequence[Parameter], values: Sequence[Any]) -> None:
        inputs: list[Any] = []
        facts: list[Any] = []  # for a pointer, its offset in elements and its storage's size in bytes
        spans, devices = [], set()
        for value, (name, kind, dtype, is_pointer, steers) in zip(values, parameters, strict=True):
            if is_pointer:
                if type(value) in PLAIN_TENSORS and value.dtype is dtype and not value.is_neg():
                    offset = value.storage_offset()
                else:
                    value, offset = _locate(name, value, dtype)
                storage = value.untyped_storage()
                facts.append((offset, size := storage.nbytes()))
                if size:
                    spans.append((storage.data_ptr(), size, len(inputs)))
                    devices.add(CPU if value.is_cpu else value.device)
            elif dtype.is_floating_point:
                value = float(value)
                facts.append(value.hex() if steers else None)
            else:
                if not (dtype is torch.int32 and type(value) is int and -(2**31) <= value < 2**31):
                    value = _integer(name, kind, value, dtype)
                facts.append(value if steers else None)
            inputs.append(value)
        self.inputs, self._facts, self._parameters, self._spans = inputs, facts, parameters, spans
        self.device: torch.device = devices.pop() if len(devices) == 1 else self._without_common_device()
        self.is_on_cpu = self.device is CPU
        self.is_capturing, self.stream = (False, None) if self.is_on_cpu else stream_state(self.device)
        self._overlaps = _overlapping(spans)
        self.key: Hashable = (self.is_on_cpu or (self.device, self.stream), *facts, *self._overlaps.items())

    def values(self, tape: Tape) -> list[Value]:
        """The arguments as a trace sees them."""
        return [self._value(tape, position) for position in range(len(self._parameters))]

    def _value(self, tape: Tape, position: int) -> Value:
        name, _, dtype, is_pointer, steers = self._parameters[position]
        source = tape.inputs[position]
        if is_pointer:
            offset, size = self._facts[position]
            buffer = Buffer(name, source, dtype, size, *self._overlaps.get(position, (position, 0)))
            return Pointer((buffer,), scalar(offset, torch.int64))
        if steers:
            return scalar(self.inputs[position], dtype)
        if self.is_on_cpu:
            return tape.view(shared_scalar, source, dtype, shape=(1,), dtype=dtype)
        return tape.apply(scalar, [source], dtype, self.device, shape=(1,), dtype=dtype)

    def reject_cpu_tensors(self) -> None:
        for _, _, position in self._spans:
            if self.inputs[position].is_cpu and not self.inputs[position].is_pinned():
                name = self._parameters[position].name
                raise ValueError(f"Pointer argument {name} cannot be accessed from Triton (cpu tensor?)")

    def _without_common_device(self) -> torch.device:
        self.reject_cpu_tensors()
        if devices := sorted({str(self.inputs[position].device) for _, _, position in self._spans}):
            raise NotExecutable(f"tensors on several devices ({', '.join(devices)})")
        return CPU  # no argument has any memory


def _integer(name: str, kind: str, value: Any, dtype: torch.dtype) -> int:
    """As in Triton's launcher, only a signed type's range is checked."""
    number = bool(value) if dtype is torch.bool else operator.index(value)
    wrapped = wrap(number, dtype)
    if not -(2**63) <= number < 2**64 or (wrapped != number and kind in ("i16", "i32", "i64")):
        raise OverflowError(f"the argument {name} = {number} is too big to convert to {kind}")
    return wrapped


def _locate(name: str, value: Any, dtype: torch.dtype) -> tuple[torch.Tensor, int]:
    """The storage and offset of a pointer argument. All that Triton asks of one is `data_ptr()`."""
    if isinstance(value, torch.Tensor):
        storage, offset = value.untyped_storage(), value.storage_offset() * value.element_size()
    else:
        address = value if isinstance(value, int) else 0 if value is None else value.data_ptr()
        storage = _storage_of(name, value, address)
        offset = address and address - storage.data_ptr()
    if offset % dtype.itemsize:
        raise ValueError(f"Pointer argument {name} is not aligned to its elements of {dtype.itemsize} bytes")
    return accesses.on_storage(storage, dtype), int(offset) // dtype.itemsize


def _storage_of(name: str, value: Any, address: int) -> torch.UntypedStorage:
    if not address:
        return torch.empty(0, device=CPU).untyped_storage()
    for holder in (value, getattr(value, "base", None)):  # triton.reinterpret keeps its tensor as `base`
        storage = getattr(holder, "untyped_storage", lambda: None)()
        if isinstance(storage, torch.UntypedStorage) and 0 <= address - storage.data_ptr() <= storage.nbytes():
            return storage
    if (storage := addresses.find_storage(address)) is None:
        raise ValueError(f"Pointer argument {name} ({address:#x}) belongs to no live tensor")
    return storage


def _overlapping(spans: list[tuple[int, int, int]]) -> dict[int, tuple[int, int]]:
    """For each argument that shares memory with others, the one that stands for them all and the bytes between them."""
    overlaps, first, origin, end = {}, 0, 0, 0
    for start, size, position in sorted(spans):
        if start < end:
            overlaps[position] = first, start - origin
            end = max(end, start + size)
        else:
            first, origin, end = position, start, start + size
    return dict(sorted(overlaps.items())) if overlaps else overlaps


def stream_state(device: torch.device) -> tuple[bool, int | None]:
    """Whether a CUDA graph is being captured, and the stream. Only their own stream may use a plan's constants."""
    if device.type == "meta":
        raise NotExecutable("tensors on the meta device, which hold no data")
    if device.type != "cuda":
        return False, None
    return torch.cuda.is_current_stream_capturing(), torch._C._cuda_getCurrentRawStream(device.index)
