"""Whether the rounds of a loop stay apart in memory. The answer is cautious: in doubt, they do not."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.steps import ANY_REGION
from .frame import Frame
from .tiles import Memory
from .values import Affine

_FAR = 1 << 62


class Use(enum.Enum):
    READ = enum.auto()
    WRITE = enum.auto()
    ADD = enum.auto()  # atomically, with no look at the result


class _Access(NamedTuple):
    use: Use
    memory: Memory
    offsets: Affine
    lanes: Tensor


def note(frame: Frame, use: Use, memory: Memory, offsets: Affine) -> None:
    """Tell the enclosing loops that run as batches of an access."""
    for log, lanes in frame.logs:
        log.append(_Access(use, memory, offsets, lanes))


def are_independent(log: list[_Access], count: int, by_program: Callable[[Tensor], Tensor]) -> bool:
    """Does no round of a program touch what another of its rounds writes?"""
    written = {access.memory.buffer.region for access in log if access.use is not Use.READ}
    if written and any(access.memory.buffer.region == ANY_REGION for access in log):
        return False
    for region in written:
        accesses = [access for access in log if access.memory.buffer.region == region]
        if all(access.use is Use.ADD for access in accesses):
            continue
        if not all(isinstance(access.offsets.base, Tensor) for access in accesses):
            return False
        # Tiles that lie side by side in a matrix interleave. They are apart if their columns are.
        row_bytes = {stride * a.memory.dtype.itemsize for a in accesses for stride in a.offsets.strides if stride > 1}
        if not any(_are_apart(accesses, pitch, count, by_program) for pitch in (0, *row_bytes)):
            return False
    return True


def _are_apart(accesses: list[_Access], pitch: int, count: int, by_program: Callable[[Tensor], Tensor]) -> bool:
    """Compare the range of bytes that each lane touches, modulo the pitch unless that is 0."""
    lows, highs = (torch.full((count,), bound, device="cpu") for bound in (_FAR, -_FAR))
    for _, memory, (base, strides, sizes), lanes in accesses:
        assert isinstance(base, Tensor)
        size = memory.dtype.itemsize
        kept = tuple(0 if pitch and stride * size % pitch == 0 else stride for stride in strides)
        below, above = Affine(base, kept, sizes).reach
        first = (base.reshape(len(base), -1) + below) * size + memory.buffer.shift
        low, high = (first % pitch if pitch else first).aminmax(dim=1)
        high = high + (above - below + 1) * size
        if pitch and high.max() > pitch:
            return False
        lows.scatter_reduce_(0, lanes, low.expand(len(lanes)), "amin")
        highs.scatter_reduce_(0, lanes, high.expand(len(lanes)), "amax")
    lows, order = by_program(lows).sort(1)
    return bool((by_program(highs).gather(1, order)[:, :-1] <= lows[:, 1:]).all())
