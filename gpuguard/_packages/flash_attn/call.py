"""One call of any attention function of flash-attn 2 or FlashAttention 3. Dynamo traces this module."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpuguard._attention.arguments import Arguments, is_number, require, require_tensors


class FlashCall(NamedTuple):
    """The names are upstream's. `k` and `v` are all the keys and values, so with a cache they are the cache."""

    q: Tensor
    k: Tensor
    v: Tensor
    is_flash_3: bool
    has_cache: bool
    k_new: Tensor | None = None
    v_new: Tensor | None = None
    qv: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    cu_seqlens_k_new: Tensor | None = None
    seqused_q: Tensor | None = None
    seqused_k: Tensor | None = None
    cache_seqlens: Any = None  # a tensor or a number
    cache_batch_idx: Tensor | None = None
    cache_leftpad: Tensor | None = None
    block_table: Tensor | None = None
    rotary_cos: Tensor | None = None
    rotary_sin: Tensor | None = None
    rotary_seqlens: Tensor | None = None
    alibi_slopes: Tensor | None = None
    max_seqlen_q: Any = None
    max_seqlen_k: Any = None
    rotary_interleaved: bool = True
    dropout_p: float = 0.0
    softmax_scale: float | None = None
    causal: bool = False
    window_size: tuple[int, int] = (-1, -1)
    softcap: float = 0.0
    attention_chunk: int = 0
    return_lse: bool = False

    def batch_size(self) -> int:
        return self.q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

    def capacity(self) -> int:
        """The most keys that a cache holds for one sequence."""
        return self.k.shape[1] * (1 if self.block_table is None else self.block_table.shape[1])


FIELDS = tuple(FlashCall._fields)
_OPTIONAL_TENSORS = (
    *("k_new", "v_new", "qv", "cu_seqlens_q", "cu_seqlens_k", "cu_seqlens_k_new", "seqused_q", "seqused_k"),
    *("cache_batch_idx", "cache_leftpad", "block_table", "rotary_cos", "rotary_sin", "rotary_seqlens", "alibi_slopes"),
)
_RENAMED = {"page_table": "block_table", "return_attn_probs": "return_lse", "return_softmax_lse": "return_lse"}
_PACKED = ("qkv", "kv", "num_heads_q", "cu_seqlens", "max_seqlen", "k_cache", "v_cache")
# These tune the kernels, or matter only for float8, which is refused.
_WITHOUT_EFFECT = (
    *("deterministic", "num_splits", "pack_gqa", "sm_margin", "scheduler_metadata"),
    *("q_descale", "k_descale", "v_descale", "descale_q", "descale_k", "descale_v", "gqa_parallel"),
)
PARAMETERS = frozenset((*FIELDS, *_RENAMED, *_PACKED, *_WITHOUT_EFFECT))


def read_call(given: Arguments, *, is_flash_3: bool) -> FlashCall:
    named = {_RENAMED.get(name, name): value for name, value in given.items()}
    if "cu_seqlens" in named:
        named["cu_seqlens_q"] = named["cu_seqlens_k"] = named["cu_seqlens"]
        named["max_seqlen_q"] = named["max_seqlen_k"] = named["max_seqlen"]
    if "k_cache" in named:
        named["k_new"], named["v_new"] = named["k"], named["v"]
        named["k"], named["v"] = named["k_cache"], named["v_cache"]
    elif "qkv" in named or "kv" in named:
        _unpack(named)
    require_tensors(named, ("q", "k", "v", *(("cu_seqlens_q", "cu_seqlens_k") if "max_seqlen_k" in named else ())))
    require_tensors(named, _OPTIONAL_TENSORS, may_be_none=True)
    _check_numbers(named)
    fields = {name: value for name, value in named.items() if name in FIELDS}
    return FlashCall(is_flash_3=is_flash_3, has_cache="k_cache" in named, **fields)


def _unpack(named: Arguments) -> None:
    name, parts = ("qkv", "qkv") if "qkv" in named else ("kv", "kv")
    require_tensors(named, (name,))
    packed, dimensions = named[name], 4 if "cu_seqlens_q" in named else 5
    if (query_heads := named.get("num_heads_q")) is not None and packed.dim() == 4:
        key_heads = (packed.shape[2] - query_heads) // 2
        require(query_heads + 2 * key_heads == packed.shape[2], "num_heads_q does not fit qkv", AssertionError)
        tensors = packed.split([query_heads, key_heads, key_heads], 2)
    else:
        is_packed = packed.dim() == dimensions and packed.shape[-3] >= len(parts)
        require(is_packed, f"{name} must have shape (..., {len(parts)}, num_heads, head_size)", IndexError)
        tensors = packed.unbind(-3)
    for index, part in enumerate(parts):
        named[part] = tensors[index]


def _check_numbers(named: Arguments) -> None:
    window = named.get("window_size", (-1, -1))
    is_pair = isinstance(window, (tuple, list, Tensor)) and len(window) >= 2
    require(is_pair and is_number(window[0]) and is_number(window[1]), "window_size must be two integers", TypeError)
    for name in ("dropout_p", "softcap"):
        require(is_number(named.get(name, 0.0)), f"{name} must be a number")
    for name in ("softmax_scale", "cache_seqlens", "max_seqlen_q", "max_seqlen_k"):
        require(named.get(name) is None or is_number(named[name]), f"{name} must be a number")


def is_float8(dtype: torch.dtype) -> bool:
    return "float8" in str(dtype)
