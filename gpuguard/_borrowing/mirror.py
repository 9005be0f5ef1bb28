"""Host copies of one call's tensors."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from .transfers import HOST, is_expanded, is_plain, load, span, with_bits_of


class _Extent(NamedTuple):
    start: int  # addresses on the card
    end: int
    tensor: Tensor


class Mirror:
    """Tensors that overlap on the card overlap alike here, so the CPU's kernel meets what the card's would."""

    def __init__(self, read: list[Tensor], unread: list[Tensor], wider: Mapping[torch.dtype, torch.dtype]) -> None:
        """The values of `unread` are not fetched. `wider` gives the types that are changed on the way."""
        self._hosts: dict[int, Tensor] = {}
        self._read = {id(tensor): tensor for tensor in read}
        extents = []
        for tensor in {id(tensor): tensor for tensor in (*read, *unread)}.values():
            if is_plain(tensor):
                start = tensor.data_ptr()
                extents.append(_Extent(start, start + span(tensor) * tensor.element_size(), tensor))
            else:
                host = tensor.to(HOST)
                self._hosts[id(tensor)] = host.to(wider[host.dtype]) if host.dtype in wider else host
        for group in _overlapping(extents):
            self._allocate(group, wider)
        for tensor in self._read.values():
            if is_plain(tensor):
                load(self._hosts[id(tensor)], tensor)

    def _allocate(self, group: list[_Extent], wider: Mapping[torch.dtype, torch.dtype]) -> None:
        low, _, first = group[0]
        dtype = wider.get(first.dtype, first.dtype)
        if len(group) == 1:
            if id(first) in self._read or is_expanded(first):
                host = with_bits_of(first, torch.empty_strided(first.shape, first.stride(), dtype=dtype, device=HOST))
            else:  # some CPU kernels, such as gelu's, take an output for contiguous that is not
                host = torch.empty(first.shape, dtype=dtype, device=HOST)
            self._hosts[id(first)] = host
            return
        size = first.element_size()
        block = torch.empty((max(extent.end for extent in group) - low) // size, dtype=dtype, device=HOST)
        for start, _, tensor in group:
            host = block.as_strided(tensor.shape, tensor.stride(), (start - low) // size)
            self._hosts[id(tensor)] = with_bits_of(tensor, host)

    def host(self, tensor: Tensor) -> Tensor:
        """A tensor that was on the host already is its own copy."""
        return self._hosts.get(id(tensor), tensor)


def _overlapping(extents: Iterable[_Extent]) -> Iterator[list[_Extent]]:
    """Groups of one type each, whose first member starts lowest."""
    open_groups: dict[torch.dtype, tuple[list[_Extent], int]] = {}
    for extent in sorted(extents, key=lambda extent: extent.start):
        group, end = open_groups.get(extent.tensor.dtype, ([], 0))
        if group and extent.start >= end:
            yield group
            group = []
        open_groups[extent.tensor.dtype] = [*group, extent], max(end, extent.end)
    for group, _ in open_groups.values():
        yield group
