"""The common bias classes, with xformers' names, constructors and errors. `biases` says what each one means."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from gpuguard._packages.xformers import biases

Device = torch.device | str
_Self = TypeVar("_Self", bound="AttentionBias")
_Packed = TypeVar("_Packed", bound="BlockDiagonalMask")
_Padded = TypeVar("_Padded", bound="BlockDiagonalPaddedKeysMask")


class AttentionBias:
    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu") -> Tensor:
        """The bias as a tensor to add to the scores."""
        if not biases.is_known(self):
            raise NotImplementedError
        mask = torch.full(tuple(shape[-2:]), -math.inf, dtype=dtype, device=device)
        for (first_row, row_end), (first_column, column_end) in self._blocks(*shape[-2:]):
            block = mask[first_row:row_end, first_column:column_end]
            block.masked_fill_(~biases.band(self).over(*block.shape).hidden(mask.device), 0)
        dense = biases.dense_part(self)
        return mask.expand(*shape) if dense is None else mask.expand(*shape) + dense

    def to(self: _Self, device: Device) -> _Self:
        """Lengths stay on the CPU, where the fallback reads them."""
        return self

    def _blocks(self, queries: int, keys: int) -> list[tuple[tuple[int, int], tuple[int, int]]]:
        return [((0, queries), (0, keys))]


def _check_window(size: int) -> None:
    if size <= 0:
        raise ValueError(f"The window size must be positive, not {size}")


class LowerTriangularMask(AttentionBias):
    def __init__(self, device: Device | None = None) -> None:
        """The mask holds nothing, so the device has no effect."""

    def add_bias(self, bias: Tensor) -> LowerTriangularMaskWithTensorBias:
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    def __init__(self, bias: Tensor) -> None:
        self._bias = bias

    def to(self, device: Device) -> LowerTriangularMaskWithTensorBias:
        return LowerTriangularMaskWithTensorBias(self._bias.to(device))


class LowerTriangularFromBottomRightMask(AttentionBias):
    def make_local_attention(self, window_size: int) -> LowerTriangularFromBottomRightLocalAttentionMask:
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


@dataclass
class LowerTriangularFromBottomRightLocalAttentionMask(LowerTriangularFromBottomRightMask):
    _window_size: int

    def __post_init__(self) -> None:
        _check_window(self._window_size)


@dataclass
class LocalAttentionFromBottomRightMask(AttentionBias):
    window_left: int
    window_right: int

    def __post_init__(self) -> None:
        if min(self.window_left, self.window_right) < 0:
            raise ValueError(f"The window cannot be negative: {self.window_left} left, {self.window_right} right")


@dataclass
class _Sequences:
    seqstart: Tensor
    seqstart_py: list[int]
    seqlen: Tensor
    seqlen_py: list[int]
    min_seqlen: int
    max_seqlen: int
    padding: int | None

    @classmethod
    def of(cls, lengths: Sequence[int], padding: int | None = None) -> _Sequences:
        lengths = list(lengths)
        if padding is not None and any(length > padding for length in lengths):
            raise ValueError(f"The lengths {lengths} do not fit in a padding of {padding}")
        starts = [0]
        for length in lengths:
            starts.append(starts[-1] + (length if padding is None else padding))
        start_tensor, length_tensor = (
            torch.tensor(each, dtype=torch.int32, device="cpu") for each in (starts, lengths)
        )
        return cls(start_tensor, starts, length_tensor, lengths, min(lengths or [0]), max(lengths or [0]), padding)

    def intervals(self) -> Iterator[tuple[int, int]]:
        return ((start, start + length) for start, length in zip(self.seqstart_py, self.seqlen_py, strict=False))

    def split(self, tensor: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        if tensor.shape[:2] != (1, self.seqstart_py[-1]):
            raise ValueError(f"Expected a tensor of shape (1, {self.seqstart_py[-1]}, ...), not {tuple(tensor.shape)}")
        edges = itertools.pairwise(itertools.accumulate(batch_sizes or [1] * len(self.seqlen_py), initial=0))
        return [
            tensor[0, self.seqstart_py[first] : self.seqstart_py[end]].unflatten(
                0, (end - first, self.seqlen_py[first])
            )
            for first, end in edges
        ]


@dataclass
class _BlockBias(AttentionBias):
    q_seqinfo: _Sequences
    k_seqinfo: _Sequences

    def _blocks(self, queries: int, keys: int) -> list[tuple[tuple[int, int], tuple[int, int]]]:
        described = (self.q_seqinfo.seqstart_py[-1], self.k_seqinfo.seqstart_py[-1])
        if described != (queries, keys):
            raise ValueError(f"The bias describes {described} queries and keys, not {(queries, keys)}")
        return list(zip(self.q_seqinfo.intervals(), self.k_seqinfo.intervals(), strict=True))

    def __post_init__(self) -> None:
        counts = len(self.q_seqinfo.seqlen_py), len(self.k_seqinfo.seqlen_py)
        if counts[0] != counts[1]:
            raise ValueError(f"There are {counts[0]} blocks of queries and {counts[1]} of keys")
        _check_window(getattr(self, "_window_size", 1))

    def _as(self, kind: type[_Self], **more: Any) -> _Self:
        return kind(**{field.name: getattr(self, field.name) for field in dataclasses.fields(self)} | more)


def _pack(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten(0, 1) for tensor in tensors]).unsqueeze(0)


def _lengths(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.shape[1] for tensor in tensors for _ in range(tensor.shape[0])]


@dataclass
class BlockDiagonalMask(_BlockBias):
    _batch_sizes: Sequence[int] | None = None

    @classmethod
    def from_seqlens(
        cls: type[_Packed], q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: Any = None
    ) -> _Packed:
        queries = _Sequences.of(q_seqlen)
        return cls(queries, queries if kv_seqlen is None else _Sequences.of(kv_seqlen))

    @classmethod
    def from_tensor_list(cls: type[_Packed], tensors: Sequence[Tensor]) -> tuple[_Packed, Tensor]:
        mask = cls.from_seqlens(_lengths(tensors))
        mask._batch_sizes = [len(tensor) for tensor in tensors]
        return mask, _pack(tensors)

    @classmethod
    def from_tensor_lists_qkv(
        cls: type[_Packed],
        tensors_q: Sequence[Tensor],
        tensors_k: Sequence[Tensor],
        tensors_v: Sequence[Tensor] | None = None,
    ) -> tuple[_Packed, Tensor, Tensor, Tensor | None]:
        mask = cls.from_seqlens(_lengths(tensors_q), _lengths(tensors_k))
        mask._batch_sizes = [len(tensor) for tensor in tensors_q]
        return mask, _pack(tensors_q), _pack(tensors_k), None if tensors_v is None else _pack(tensors_v)

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    def split(self, tensor: Tensor) -> list[Tensor]:
        if self.q_seqinfo.seqlen_py != self.k_seqinfo.seqlen_py:
            raise ValueError("Queries and keys have different lengths: use split_queries or split_kv")
        return self.split_queries(tensor)

    def make_causal(self) -> BlockDiagonalCausalMask:
        return BlockDiagonalCausalMask(self.q_seqinfo, self.k_seqinfo, self._batch_sizes)

    def make_causal_from_bottomright(self) -> BlockDiagonalCausalFromBottomRightMask:
        return BlockDiagonalCausalFromBottomRightMask(self.q_seqinfo, self.k_seqinfo, self._batch_sizes)

    def make_local_attention(self, window_size: int) -> BlockDiagonalCausalLocalAttentionMask:
        return self._as(BlockDiagonalCausalLocalAttentionMask, _window_size=window_size)

    def make_local_attention_from_bottomright(
        self, window_size: int
    ) -> BlockDiagonalCausalLocalAttentionFromBottomRightMask:
        return self._as(BlockDiagonalCausalLocalAttentionFromBottomRightMask, _window_size=window_size)


class BlockDiagonalCausalMask(BlockDiagonalMask):
    pass


@dataclass
class BlockDiagonalCausalLocalAttentionMask(BlockDiagonalCausalMask):
    _window_size: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        for block, queries in enumerate(self.q_seqinfo.seqlen_py):
            if queries - self._window_size >= self.k_seqinfo.seqlen_py[block]:
                raise RuntimeError(f"In block {block}, the window of the last query reaches no key")


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    def __post_init__(self) -> None:
        super().__post_init__()
        for block, queries in enumerate(self.q_seqinfo.seqlen_py):
            if queries > self.k_seqinfo.seqlen_py[block]:
                raise ValueError(f"Block {block} has more queries than keys")


@dataclass
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(BlockDiagonalCausalFromBottomRightMask):
    _window_size: int = 0


class BlockDiagonalPaddedKeysMask(_BlockBias):
    @classmethod
    def from_seqlens(
        cls: type[_Padded],
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        causal_diagonal: Any = None,
        *,
        device: Any = None,
    ) -> _Padded:
        return cls(_Sequences.of(q_seqlen), _Sequences.of(kv_seqlen, kv_padding))


class BlockDiagonalCausalWithOffsetPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    pass


@dataclass
class BlockDiagonalCausalLocalAttentionPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    _window_size: int

    @classmethod
    def from_seqlens_local(
        cls, q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], window_size: int
    ) -> BlockDiagonalCausalLocalAttentionPaddedKeysMask:
        return cls(_Sequences.of(q_seqlen), _Sequences.of(kv_seqlen, kv_padding), window_size)
