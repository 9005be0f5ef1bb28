"""What each of xformers' bias classes means. Dynamo traces this module."""

from typing import Any

from torch import Tensor

from gpuguard._attention.band import Band
from gpuguard._attention.blocks import Packing

# Classes are matched by name, since they live in xformers, in mslk or here. A subclass may mean anything, and
# xformers' kernels refuse it too.
_UNMASKED = (
    "BlockDiagonalMask",
    "BlockDiagonalPaddedKeysMask",
    "BlockDiagonalGappyKeysMask",
    "PagedBlockDiagonalPaddedKeysMask",
    "PagedBlockDiagonalGappyKeysMask",
)
_CAUSAL_FROM_START = (
    "LowerTriangularMask",
    "LowerTriangularMaskWithTensorBias",
    "BlockDiagonalCausalMask",
    "BlockDiagonalCausalLocalAttentionMask",
)
_CAUSAL_FROM_END = (
    "LowerTriangularFromBottomRightMask",
    "LowerTriangularFromBottomRightLocalAttentionMask",
    "BlockDiagonalCausalFromBottomRightMask",
    "BlockDiagonalCausalLocalAttentionFromBottomRightMask",
    "BlockDiagonalCausalWithOffsetPaddedKeysMask",
    "BlockDiagonalCausalLocalAttentionPaddedKeysMask",
    "BlockDiagonalCausalWithOffsetGappyKeysMask",
    "PagedBlockDiagonalCausalWithOffsetPaddedKeysMask",
    "PagedBlockDiagonalCausalWithOffsetGappyKeysMask",
    "PagedBlockDiagonalCausalLocalPaddedKeysMask",
)
_WINDOW_FROM_END = (
    "LocalAttentionFromBottomRightMask",
    "BlockDiagonalLocalAttentionPaddedKeysMask",
    "BlockDiagonalLocalAttentionFromBottomRightGappyKeysMask",
)
KNOWN = (*_UNMASKED, *_CAUSAL_FROM_START, *_CAUSAL_FROM_END, *_WINDOW_FROM_END)


def is_known(bias: Any) -> bool:
    return (
        bias is None or type(bias).__name__ in KNOWN or (isinstance(bias, Tensor) and not hasattr(bias, "_subtensor"))
    )


def band(bias: Any) -> Band:
    name = type(bias).__name__
    if name in _WINDOW_FROM_END:
        return Band(bias.window_left, bias.window_right, True)
    if name in _CAUSAL_FROM_START or name in _CAUSAL_FROM_END:
        return Band(bias._window_size - 1 if "Local" in name else None, 0, name in _CAUSAL_FROM_END)
    return Band(None, None, False)


def dense_part(bias: Any) -> Tensor | None:
    """In some releases the causal masks are themselves tensors, which wrap what they hold."""
    name = type(bias).__name__
    if name == "LowerTriangularMaskWithTensorBias":
        held: Tensor = bias._subtensor if hasattr(bias, "_subtensor") else bias._bias
        return held
    return bias if isinstance(bias, Tensor) and name != "LowerTriangularMask" else None


def is_packed(bias: Any) -> bool:
    return "BlockDiagonal" in type(bias).__name__


def packing(bias: Any) -> Packing | None:
    if not is_packed(bias):
        return None
    name, query_starts, keys = type(bias).__name__, bias.q_seqinfo.seqstart, bias.k_seqinfo
    if name.startswith("Paged"):
        key_starts = keys.seqstart if "Gappy" in name else None
        return Packing(query_starts, key_starts, keys.seqlen, bias.block_tables, bias.page_size)
    return Packing(query_starts, keys.seqstart, keys.seqlen if name.endswith("KeysMask") else None, None, 0)
