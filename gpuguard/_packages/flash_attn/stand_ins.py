"""FlashAttention's functions where the package is absent: upstream's signatures, for the guard to wrap."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from gpuguard._attention import package_faults
from gpuguard._attention.function_guard import guard
from gpuguard._attention.supplied import missing_function, new_module, signature
from gpuguard._core.record import Diagnosis

from . import FLASH_2, FLASH_3
from .library import Flash2, Flash3
from .rules import flash_3_steps, flash_attn_steps

_LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
_MASK: dict[str, Any] = {"softmax_scale": None, "causal": False, "window_size": (-1, -1), "softcap": 0.0}
_OPTIONS = {"dropout_p": 0.0, **_MASK, "alibi_slopes": None, "deterministic": False, "return_attn_probs": False}


def _unset(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split())


_SIGNATURES_2 = {
    "flash_attn_func": signature("q k v", **_OPTIONS),
    "flash_attn_qkvpacked_func": signature("qkv", **_OPTIONS),
    "flash_attn_kvpacked_func": signature("q kv", **_OPTIONS),
    "flash_attn_varlen_func": signature(f"q k v {_LENGTHS}", **_OPTIONS, block_table=None),
    "flash_attn_varlen_qkvpacked_func": signature("qkv cu_seqlens max_seqlen", **_OPTIONS),
    "flash_attn_varlen_kvpacked_func": signature(f"q kv {_LENGTHS}", **_OPTIONS),
    "flash_attn_with_kvcache": signature(
        "q k_cache v_cache",
        **_unset("k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad block_table"),
        **_MASK,
        rotary_interleaved=True,
        alibi_slopes=None,
        num_splits=0,
        return_softmax_lse=False,
    ),
}

_SCALE: dict[str, Any] = {"softmax_scale": None, "causal": False}
_DESCALES = _unset("q_descale k_descale v_descale")
_WINDOW: dict[str, Any] = {"window_size": (-1, -1), "attention_chunk": 0, "softcap": 0.0}
_OPTIONS_3 = {**_SCALE, "qv": None, **_DESCALES, **_WINDOW, "num_splits": 1, "pack_gqa": None, "deterministic": False}
_LAST: dict[str, Any] = {"sm_margin": 0, "return_attn_probs": False}
_TUNING: dict[str, Any] = {"num_splits": 0, "pack_gqa": None, "sm_margin": 0}
_SIGNATURES_3 = {
    "flash_attn_func": signature("q k v", **_OPTIONS_3, **_LAST),
    "flash_attn_qkvpacked_func": signature(
        "qkv", **_SCALE, **_DESCALES, **_WINDOW, deterministic=False, num_heads_q=None, **_LAST
    ),
    "flash_attn_varlen_func": signature(f"q k v {_LENGTHS}", seqused_q=None, seqused_k=None, **_OPTIONS_3, **_LAST),
    "flash_attn_with_kvcache": signature(
        "q k_cache v_cache",
        **_unset("k v qv rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad page_table"),
        **_unset("cu_seqlens_q cu_seqlens_k_new max_seqlen_q rotary_seqlens"),
        **_DESCALES,
        **_SCALE,
        **_WINDOW,
        rotary_interleaved=True,
        scheduler_metadata=None,
        **_TUNING,
        return_softmax_lse=False,
    ),
    "flash_attn_combine": signature("out_partial lse_partial", out=None, out_dtype=None),
    "get_scheduler_metadata": signature(
        "batch_size max_seqlen_q max_seqlen_k num_heads_q num_heads_kv headdim cache_seqlens",
        **_unset("qkv_dtype headdim_v cu_seqlens_q cu_seqlens_k_new cache_leftpad page_size"),
        max_seqlen_k_new=0,
        causal=False,
        window_size=(-1, -1),
        attention_chunk=0,
        has_softcap=False,
        **_TUNING,
    ),
}


@functools.cache
def why_missing(*, is_flash_3: bool) -> Callable[[], Diagnosis]:
    package = (
        (Flash3.title, "flash-attn-3", flash_3_steps) if is_flash_3 else (Flash2.title, "flash-attn", flash_attn_steps)
    )
    return functools.cache(lambda: package_faults.missing(*package))


def fill_interface(module: ModuleType) -> None:
    is_flash_3 = module.__name__ != FLASH_2
    for name, parameters in (_SIGNATURES_3 if is_flash_3 else _SIGNATURES_2).items():
        setattr(module, name, missing_function(name, parameters, why_missing(is_flash_3=is_flash_3)))


@functools.cache
def for_a_framework(*, is_flash_3: bool, always_returns_lse: bool = False) -> tuple[Flash2, ModuleType]:
    """The guarded functions, in a module that no import finds."""
    module = new_module(FLASH_3[0] if is_flash_3 else FLASH_2)
    fill_interface(module)
    library = Flash3(module, always_returns_lse=always_returns_lse) if is_flash_3 else Flash2(module)
    library.unusable = why_missing(is_flash_3=is_flash_3)
    for name in library.functions:
        setattr(module, name, guard(library, name, getattr(module, name), None))
    return library, module
