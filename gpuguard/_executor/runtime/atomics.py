"""Atomics over flat lists of lanes. Lanes with one address take their turns in order, as they might on a GPU."""

import torch
from torch import Tensor

from ..scalars.constants import INTEGER_OF_SIZE, Function
from .accesses import scatter_masked


def _queues(offsets: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Sort the lanes by address, those that are masked off first. Return the addresses, the order and each turn."""
    offsets, order = offsets.masked_fill(~mask, -1).sort(stable=True)
    return offsets, order, torch.arange(len(offsets), device=offsets.device) - torch.searchsorted(offsets, offsets)


def update(memory: Tensor, offsets: Tensor, values: Tensor, mask: Tensor, combine: Function) -> Tensor:
    """Apply an associative operation, and return what each lane found."""
    offsets, order, turns = _queues(offsets, mask)
    first, after = memory[offsets.clamp(min=0)], values[order]
    after = torch.where(turns == 0, combine(first, after), after)
    for step in range((len(offsets) - 1).bit_length()):  # a scan within each queue
        if memory.is_cpu and not (turns[offsets >= 0] >> step).any():
            break
        after = torch.where(turns >= 1 << step, combine(after.roll(1 << step), after), after)
    is_last = turns.roll(-1) == 0
    scatter_masked(memory, offsets, after, is_last & (offsets >= 0), (), ())
    return torch.empty_like(first).index_put_((order,), torch.where(turns == 0, first, after.roll(1)))


def compare_and_swap(memory: Tensor, offsets: Tensor, expected: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Bits are compared. The number of rounds depends on the data, so this waits for the device."""
    dtype, bits = memory.dtype, INTEGER_OF_SIZE[memory.element_size()]
    memory, expected, values = memory.view(bits), expected.view(bits), values.view(bits)
    addresses, lanes, _ = _queues(offsets, mask)
    lanes, found = lanes[addresses >= 0], torch.zeros_like(values)
    while len(lanes):  # at each address, settle the lanes up to the first that changes it
        addresses = offsets[lanes]
        found[lanes] = old = memory[addresses]
        changes = (old == expected[lanes]) & (old != values[lanes])
        earlier = changes.cumsum(0) - changes.long()
        is_settled = earlier == earlier[torch.searchsorted(addresses, addresses)]
        winners = lanes[is_settled & changes]
        memory[offsets[winners]] = values[winners]
        lanes = lanes[~is_settled]
    return found.view(dtype)
