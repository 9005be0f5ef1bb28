"""The forms that a value takes while tracing. Each but Dense knows something that saves work on the device.

An `axis` counts the dimensions of a block. A Dense value has one more in front, for the programs.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.tape import Dense, Node, Shape


class Affine(NamedTuple):
    """The integers `base + sum(strides[axis] * index[axis])`, wrapping as the base's dtype does."""

    base: Dense
    strides: Shape
    sizes: Shape  # 1 where the stride is 0

    @property
    def dtype(self) -> torch.dtype:
        return self.base.dtype

    @property
    def axes(self) -> list[int]:
        return [axis for axis, stride in enumerate(self.strides) if stride]

    @property
    def reach(self) -> tuple[int, int]:
        """The least and the most that the strides add to the base."""
        spans = [stride * (size - 1) for stride, size in zip(self.strides, self.sizes, strict=True)]
        return sum(span for span in spans if span < 0), sum(span for span in spans if span > 0)


class Range(NamedTuple):
    """The indices from `start` up to `stop`, along an axis of this size. Both hold one value, or one per program."""

    start: Tensor
    stop: Tensor
    size: int


class Box(NamedTuple):
    """A mask that is true inside a range along some axes."""

    ranges: dict[int, Range]
    rank: int


class Split(NamedTuple):
    """A block in two parts, before and after `cut`: typically the data of a masked load, and its padding.

    The padding seldom varies along the axis, or is never used, so computing with it costs next to nothing.
    """

    axis: int
    cut: int
    size: int
    head: Dense
    tail: Dense


class Buffer(NamedTuple):
    """The storage behind a tensor argument."""

    name: str
    source: Node  # a tensor in that storage
    dtype: torch.dtype  # of that tensor
    size: int  # in bytes
    region: int  # equal for buffers that share memory
    shift: int = 0  # bytes from the start of its region


class Pointer(NamedTuple):
    """Offsets into a buffer, in elements. With several buffers, an offset's high bits say which."""

    buffers: tuple[Buffer, ...]
    offset: Dense | Affine


BUFFER_SPACING = 1 << 52

Value = Dense | Affine | Box | Split | Pointer


def as_affine(value: Dense | Affine) -> Affine:
    if isinstance(value, Affine):
        return value
    rank = len(value.shape) - 1
    return Affine(value, (0,) * rank, (1,) * rank)


def make_affine(base: Dense, strides: Sequence[int], sizes: Sequence[int]) -> Dense | Affine:
    strides = tuple(stride if size > 1 else 0 for stride, size in zip(strides, sizes, strict=True))
    if not any(strides):
        return base
    return Affine(base, strides, tuple(size if stride else 1 for stride, size in zip(strides, sizes, strict=True)))


def single(value: Value) -> float | None:
    """The number that the value is for all programs and elements, if that is evident."""
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else None


def collapsed(known: Tensor) -> Tensor:
    """One element, if all are the same."""
    if known.numel() > 1 and torch.equal(*known.aminmax()):
        return known[(slice(0, 1),) * known.dim()]
    return known


def extremes(known: Tensor) -> tuple[int, int]:
    least, most = (known, known) if known.numel() == 1 else known.aminmax()
    return int(least), int(most)


def common_shape(shapes: Iterable[Sequence[int]]) -> Shape:
    return tuple(map(max, zip(*shapes, strict=True)))


def resized(shape: Sequence[int], dimension: int, size: int) -> Shape:
    return (*shape[:dimension], size, *shape[dimension + 1 :])
