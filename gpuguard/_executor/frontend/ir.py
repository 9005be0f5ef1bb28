"""TTIR as plain records."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

# MLIR's integers have no sign, which each op supplies. fp8 is carried as its bits: few torch ops accept it.
CARRIERS = {
    "i1": torch.bool,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
    "f8E4M3FN": torch.int8,
    "f8E5M2": torch.int8,
}
FLOAT8 = {"f8E4M3FN": torch.float8_e4m3fn, "f8E5M2": torch.float8_e5m2}


@dataclass(frozen=True)
class Type:
    """A scalar or a block of `element`, or of pointers to it."""

    element: str
    shape: tuple[int, ...] = ()
    is_pointer: bool = False

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        return CARRIERS[self.element]


@dataclass(eq=False)
class Op:
    name: str
    operands: list[str]
    results: list[str]
    successors: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    regions: list[Region] = field(default_factory=list)
    operand_types: list[Type] = field(default_factory=list)
    result_types: list[Type] = field(default_factory=list)
    location: str = ""  # file:line
    # Filled in after parsing:
    function: Callable[..., torch.Tensor] | None = None  # what an elementwise op computes
    keeps_all_bits: bool = False  # its pointer may be any 64-bit number, and is later read as one
    last_uses: list[str] = field(default_factory=list)  # the values that nothing after this op needs

    @property
    def type(self) -> Type:
        return self.result_types[0]

    def __str__(self) -> str:
        return f"{self.name} at {self.location}" if self.location else self.name


@dataclass(eq=False)
class Block:
    label: str = ""
    arguments: list[str] = field(default_factory=list)
    argument_types: list[Type] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)  # the last one is the terminator


Region = list[Block]


def walk(*regions: Region) -> Iterator[Op]:
    """Every op in these regions, nested ones included."""
    for region in regions:
        for block in region:
            for op in block.ops:
                yield op
                if op.regions:
                    yield from walk(*op.regions)


def blocks_of(*regions: Region) -> Iterator[Block]:
    """Every block in these regions, nested ones included."""
    for region in (*regions, *(nested for op in walk(*regions) for nested in op.regions)):
        yield from region


def largest_block(ops: Iterable[Op]) -> int:
    return max((math.prod(kind.shape) for op in ops for kind in op.result_types), default=1)
