"""The tensors behind the addresses that bitsandbytes passes, and the pieces in which they are worked on."""

from collections.abc import Iterator

import torch
from torch import Tensor

Address = int | None
_SMALLEST_PIECE, _LARGEST_PIECE = 1 << 16, 1 << 23  # in values; both hold whole blocks of any size
_paged: dict[int, Tensor] = {}  # bitsandbytes never frees these


def at(address: Address, count: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """A flat tensor over that memory, which is the current card's, or a paged optimizer's on the host."""
    size = count * dtype.itemsize
    if address in _paged:
        return _paged[address][:size].view(dtype)
    device = torch.device("cuda", torch.cuda.current_device())
    storage = torch._C._construct_storage_from_data_pointer(address or 0, device, size)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, (count,), (1,))


def pieces(count: int) -> Iterator[slice]:
    """So that the temporary tensors stay small beside the whole."""
    size = min(max(count // 8 // _SMALLEST_PIECE, 1) * _SMALLEST_PIECE, _LARGEST_PIECE)
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def scaled(piece: slice, unit: int) -> slice:
    """The bytes or the blocks of a piece, where each holds `unit` values."""
    return slice(piece.start // unit, -(piece.stop // -unit))


def allocate_paged(size: int) -> int:
    """A paged optimizer's state lives on the host, and crosses the bus a piece at a time."""
    block = torch.empty(size, dtype=torch.uint8, device="cpu")
    _paged[block.data_ptr()] = block
    return block.data_ptr()


def fill(address: Address, _: Address, value: float, count: int, *, kind: str) -> None:
    at(address, count, torch.uint8 if kind == "uint8" else torch.float32).fill_(value)
