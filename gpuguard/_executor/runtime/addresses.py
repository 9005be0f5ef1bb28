"""Memory by address, for pointers made from integers. Only a live tensor's storage is ever touched."""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from . import accesses
from .accesses import Shape

_found: weakref.WeakValueDictionary[int, UntypedStorage] = weakref.WeakValueDictionary()  # by their objects' addresses


def _holding(storages: Iterable[UntypedStorage], address: int, device: torch.device | None) -> UntypedStorage | None:
    """The one that reaches furthest: a tensor made from a part of another's memory has a storage of its own."""
    holding = [s for s in storages if 0 <= address - s.data_ptr() < s.nbytes() and device in (None, s.device)]
    return max(holding, key=lambda storage: storage.data_ptr() + storage.nbytes(), default=None)


def _scan(generation: int) -> Iterator[UntypedStorage]:
    for item in gc.get_objects(generation):
        if issubclass(type(item), Tensor):  # isinstance would wake lazy proxies
            with contextlib.suppress(RuntimeError):  # sparse tensors and wrappers have no memory of their own
                storage = item.untyped_storage()
                if storage.device.type != "meta" and storage.data_ptr():
                    yield storage


def _allocated_block(address: int, device: torch.device | None) -> UntypedStorage | None:
    """torch's CUDA allocator also knows the tensors that `gc.freeze` has hidden."""
    for segment in torch.cuda.memory_snapshot() if torch.cuda.is_initialized() else ():
        start, owner = segment["address"], torch.device("cuda", segment["device"])
        for block in segment["blocks"] if device in (None, owner) else ():
            if block["state"] == "active_allocated" and 0 <= address - start < block["requested_size"]:
                return torch._C._construct_storage_from_data_pointer(start, owner, block["requested_size"])  # type: ignore[return-value, unused-ignore]
            start += block["size"]
    return None


def find_storage(address: int, device: torch.device | None = None) -> UntypedStorage | None:
    """torch keeps no list of its tensors, so ask the garbage collector, youngest objects first."""
    known = (reference() for reference in _found.valuerefs())
    storage = _holding((each for each in known if each is not None), address, device)
    for generation in range(3):
        if storage is None:
            storage = _holding(_scan(generation), address, device)
    if storage is None:
        return _allocated_block(address, device)
    _found[id(storage)] = storage
    return storage


class Access(NamedTuple):
    """Windows of one shape, whose starts count elements from address 0."""

    dtype: torch.dtype
    strides: Shape
    sizes: Shape
    where: str


class AddressSpace:
    """The memory that one launch can reach. Finding an address waits for the device."""

    def __init__(self, device: torch.device, inputs: Sequence[Any]) -> None:
        self._device = device
        self._inputs = inputs

    def parts(self, starts: Tensor, mask: Tensor, access: Access) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Each storage that the unmasked windows lie in, with their starts in it and the mask of those that do."""
        own = [value.untyped_storage() for value in self._inputs if isinstance(value, Tensor)]
        size = access.dtype.itemsize
        reach = sum(stride * (length - 1) for stride, length in zip(access.strides, access.sizes, strict=True))
        (starts, left), parts = torch.broadcast_tensors(starts, mask), []
        while left.any():
            first = int(starts.reshape(-1)[left.reshape(-1).to(torch.uint8).argmax()])
            storage = _holding(own, first * size, self._device)
            if storage is None:
                storage = find_storage(first * size, self._device)
            if storage is None or storage.data_ptr() % size:
                is_plain = 0 <= first * size < 1 << 63
                problem = f"the address {first * size:#x}" if is_plain else "a misaligned or negative address"
                raise IndexError(f"{access.where} uses {problem}, which belongs to no live tensor on {self._device}")
            low, length = storage.data_ptr() // size, storage.nbytes() // size
            if first + reach >= low + length:
                raise IndexError(
                    f"{access.where} reaches outside the storage at {storage.data_ptr():#x} ({length} elements): "
                    "an offset is wrong or a mask is missing"
                )
            inside = left & (starts >= low) & (starts < low + length - reach)
            memory = accesses.on_storage(storage, access.dtype).as_strided((length,), (1,), 0)
            parts.append((memory, (starts - low) * inside, inside))
            left = left & ~inside
        return parts


def load(space: AddressSpace, starts: Tensor, mask: Tensor, access: Access) -> Tensor:
    shape = torch.broadcast_shapes(starts.shape, mask.shape, (1, *access.sizes))
    result = None
    for memory, offsets, inside in space.parts(starts, mask, access):
        value = accesses.gather(memory, offsets, access.strides, access.sizes)
        result = value if result is None else torch.where(inside, value, result)
    return starts.new_zeros(shape, dtype=access.dtype) if result is None else result


def store(space: AddressSpace, starts: Tensor, value: Tensor, mask: Tensor, access: Access) -> None:
    for memory, offsets, inside in space.parts(starts, mask, access):
        accesses.scatter_masked(memory, offsets, value, inside, access.strides, access.sizes)


def atomic(
    function: Callable[..., Tensor], access: Access, space: AddressSpace, starts: Tensor, *rest: Tensor
) -> Tensor:
    """Call one of the functions of `atomics` for each storage. The last operand is the mask."""
    *operands, mask = rest
    found = starts.new_zeros(starts.shape, dtype=access.dtype)
    for memory, offsets, inside in space.parts(starts, mask, access):
        found = torch.where(inside, function(memory, offsets, *operands, inside), found)
    return found
