"""SageAttention's functions where the package is absent or does not load: its signatures, for the guard to wrap."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from gpuguard._attention import package_faults
from gpuguard._attention.faults import describe
from gpuguard._attention.supplied import missing_function, signature
from gpuguard._core.record import Diagnosis

from .rules import sage_steps

_batch = functools.partial(signature, "q k v", takes_any_keyword=True, tensor_layout="HND")
_PLAIN: dict[str, Any] = {"is_causal": False, "sm_scale": None}
_CUDA: dict[str, Any] = {"is_causal": False, "qk_quant_gran": "per_thread", "sm_scale": None}
_VARLEN = signature(
    "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k", takes_any_keyword=True, **_PLAIN, smooth_k=True
)
_SAGE_1 = {"sageattn": _batch(**_PLAIN, smooth_k=True), "sageattn_varlen": _VARLEN}
_SAGE_2 = {
    "sageattn": _batch(**_PLAIN, return_lse=False),
    "sageattn_varlen": _VARLEN,
    "sageattn_qk_int8_pv_fp16_triton": _batch(
        quantization_backend="triton", is_causal=False, attn_mask=None, sm_scale=None, smooth_k=True, return_lse=False
    ),
    "sageattn_qk_int8_pv_fp16_cuda": _batch(
        **_CUDA, pv_accum_dtype="fp32", smooth_k=True, smooth_v=False, return_lse=False
    ),
    "sageattn_qk_int8_pv_fp8_cuda": _batch(
        **_CUDA, pv_accum_dtype="fp32+fp16", smooth_k=True, smooth_v=False, return_lse=False
    ),
    "sageattn_qk_int8_pv_fp8_cuda_sm90": _batch(**_CUDA, pv_accum_dtype="fp32+fp32", smooth_k=True, return_lse=False),
}


_SAGE_3 = signature("q k v", takes_any_keyword=True, attn_mask=None, is_causal=False, per_block_mean=True)


@functools.cache
def why_missing() -> Diagnosis:
    return package_faults.missing("SageAttention", "sageattention", sage_steps)


def fill(module: ModuleType, why: Callable[[], Diagnosis] = why_missing, *, is_sage_1: bool = False) -> None:
    for name, parameters in (_SAGE_1 if is_sage_1 else _SAGE_2).items():
        setattr(module, name, missing_function(name, parameters, why))


def lacking_from(package: ModuleType) -> dict[str, Callable[..., Any]]:
    """Sage 2's functions that an installed Sage 1 does not have."""
    names = _SAGE_2.keys() - vars(package).keys()
    return {name: missing_function(name, _SAGE_2[name], why_missing) for name in names}


@functools.cache
def why_sage_3_is_missing() -> Diagnosis:
    fix = "Build `sageattn3` from SageAttention's repository. It runs only on Blackwell cards."
    return describe("attention-package-missing", "The program asks for SageAttention 3, which is not installed.", fix)


def sage_3() -> dict[str, Callable[..., Any]]:
    return {"sageattn3_blackwell": missing_function("sageattn3_blackwell", _SAGE_3, why_sage_3_is_missing)}
