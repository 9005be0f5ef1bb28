"""SageAttention's functions as exact attention, without its 8-bit rounding. Dynamo traces this module."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from gpuguard._attention import traceable
from gpuguard._attention.arguments import DTYPES, Arguments, is_number, require, require_tensors
from gpuguard._attention.band import Band
from gpuguard._attention.blocks import Packing
from gpuguard._attention.library import Fallback
from gpuguard._attention.problem import Problem

# The rest only choose how the kernels round.
PARAMETERS = frozenset(
    (
        *("q", "k", "v", "tensor_layout", "is_causal", "sm_scale", "return_lse", "attn_mask"),
        *("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"),
        *("smooth_k", "smooth_v", "quantization_backend", "qk_quant_gran", "pv_accum_dtype", "per_block_mean"),
    )
)


def prepare(given: Arguments, *, runs_on_triton: bool) -> Fallback:
    """The messages and their classes are SageAttention's, except where it would read out of bounds."""
    require_tensors(given, ("q", "k", "v"))
    require_tensors(given, ("attn_mask",), may_be_none=True)
    q, k, v = given["q"], given["k"], given["v"]
    require(q.dtype in DTYPES, "Input tensors must be in dtype of torch.float16 or torch.bfloat16", AssertionError)
    require(q.device == k.device == v.device, "All tensors must be on the same device.", AssertionError)
    require(q.dtype == k.dtype == v.dtype, "All tensors must have the same dtype.", AssertionError)
    dimensions = 3 if "cu_seqlens_q" in given else 4
    require(q.dim() == k.dim() == v.dim() == dimensions, f"q, k and v must have {dimensions} dimensions", ValueError)
    is_contiguous = q.stride(-1) == 1 and k.stride(-1) == 1 and v.stride(-1) == 1
    require(is_contiguous, "Last dim of qkv must be contiguous.", AssertionError)
    require(given.get("sm_scale") is None or is_number(given["sm_scale"]), "sm_scale must be a number", TypeError)
    is_known = given.get("qk_quant_gran", "per_warp") in ("per_warp", "per_thread")
    require(is_known, "qk_quant_gran must be either 'per_warp' or 'per_thread'.", AssertionError)
    return _prepare_packed(given) if dimensions == 3 else _prepare_batch(given, runs_on_triton)


def _problem(
    q: Tensor, k: Tensor, v: Tensor, given: Arguments, bias: Tensor | None, packing: Packing | None
) -> Problem:
    fits = k.shape == v.shape and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3]) and q.shape[3] > 0
    require(fits, "k and v must have one shape, with the batch size and the head size of q", ValueError)
    require(k.shape[2] and q.shape[2] % k.shape[2] == 0, "num_qo_heads must be divisible by num_kv_heads", ValueError)
    scale = q.shape[3] ** -0.5 if given.get("sm_scale") is None else given["sm_scale"]
    band = Band(None, 0 if given.get("is_causal") else None, False)  # from the first key, unlike FlashAttention's
    return Problem(q, k, v, float(scale), 0.0, bias, band, packing)


def _prepare_batch(given: Arguments, runs_on_triton: bool) -> Fallback:
    layout = given.get("tensor_layout", "HND")
    require(layout in ("HND", "NHD"), f"Unknown tensor layout: {layout}", ValueError)
    q, k, v = (given[name].transpose(1, 2) if layout == "HND" else given[name] for name in ("q", "k", "v"))
    if runs_on_triton and given.get("is_causal"):
        require(q.shape[1] == k.shape[1], "qo_len and kv_len must be equal for causal attention", AssertionError)
    problem = _problem(q, k, v, given, _bias(given.get("attn_mask"), q, k), None)

    def run() -> Any:
        if not given.get("return_lse"):
            return _in_layout(traceable.attend(problem), layout)
        out, lse = traceable.attend_with_lse_and_autograd(problem)
        return _in_layout(out, layout), lse.squeeze(-1).transpose(1, 2).float().contiguous()

    return Fallback(run)


def _in_layout(out: Tensor, layout: str) -> Tensor:
    """Contiguous, as programs `view` it."""
    return out.transpose(1, 2).contiguous() if layout == "HND" else out


def _bias(mask: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    if mask is None:
        return None
    is_valid = mask.dtype in (torch.bool, q.dtype)
    require(is_valid, "attn_mask must be of dtype bool or the same dtype as q.", AssertionError)
    require(mask.device == q.device, "All tensors must be on the same device.", AssertionError)
    shape = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    misfits = [axis for axis in range(-min(mask.dim(), 4), 0) if mask.shape[axis] not in (1, shape[axis])]
    require(mask.dim() <= 4 and not misfits, "attn_mask cannot be broadcast to the scores", AssertionError)
    return (torch.where(mask, q.new_zeros(()), -math.inf) if mask.dtype == torch.bool else mask).expand(shape)


def _prepare_packed(given: Arguments) -> Fallback:
    require_tensors(given, ("cu_seqlens_q", "cu_seqlens_k"))
    queries, keys = given["cu_seqlens_q"], given["cu_seqlens_k"]
    are_integers = queries.dtype in (torch.int32, torch.int64) and keys.dtype in (torch.int32, torch.int64)
    require(are_integers, "cu_seqlens_q and cu_seqlens_k must have dtype torch.int32 or torch.int64.", AssertionError)
    require(
        queries.device == keys.device == given["q"].device, "All tensors must be on the same device.", AssertionError
    )
    require(
        queries.dim() == 1 and queries.shape == keys.shape, "cu_seqlens_q and cu_seqlens_k differ in shape", ValueError
    )
    packing = Packing(queries, keys, keys.diff(), None, 0, queries.diff(), None)
    problem = _problem(given["q"][None], given["k"][None], given["v"][None], given, None, packing)
    why_not = "" if given.get("attn_mask") is None else "a mask over packed sequences"
    return Fallback(lambda: traceable.attend(problem).squeeze(0), why_not)
