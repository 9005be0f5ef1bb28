"""FlashAttention's results, computed without its kernels, for a call that is valid. Dynamo traces this module."""

import math

import torch
from torch import Tensor

from gpuguard._attention import traceable
from gpuguard._attention.band import Band
from gpuguard._attention.blocks import Packing
from gpuguard._attention.problem import Problem

from .call import FlashCall, is_float8


def why_no_fallback(call: FlashCall) -> str:
    if is_float8(call.q.dtype):
        return "quantised inputs"
    if call.attention_chunk:
        return "attention_chunk"
    return (
        "the returned dropout mask, which is laid out by the kernel" if call.return_lse and call.dropout_p > 0 else ""
    )


def band(call: FlashCall) -> Band:
    """Both ends are aligned to the last key. A window as long as the keys counts as none."""
    left, right = int(call.window_size[0]), int(call.window_size[1])
    if call.causal:
        right = 0
    elif right >= 0 and not call.is_flash_3 and _is_past_all_keys(call, right):
        right = -1
    return Band(None if left < 0 else left, None if right < 0 else right, True)


def _is_past_all_keys(call: FlashCall, distance: int) -> bool:
    if call.cu_seqlens_q is None:
        return distance >= call.capacity()
    # With as many queries as keys it changes nothing, and the longest length may be a tensor that a graph cannot read.
    return call.cu_seqlens_q is not call.cu_seqlens_k and bool(distance >= call.max_seqlen_k)


def sequence_of_each(count: int, starts: Tensor) -> tuple[Tensor, Tensor]:
    """For each of these packed tokens, its sequence and its position in it. Spare ones join the last sequence."""
    tokens = torch.arange(count, device=starts.device)
    sequences = (torch.searchsorted(starts.long(), tokens, right=True) - 1).clamp(0, starts.shape[0] - 2)
    return sequences, tokens - starts[sequences]


def varlen_packing(call: FlashCall) -> Packing | None:
    query_starts, key_starts = call.cu_seqlens_q, call.cu_seqlens_k
    if query_starts is None or key_starts is None:
        return None
    query_lengths = query_starts.diff() if call.seqused_q is None else call.seqused_q
    key_lengths = key_starts.diff() if call.seqused_k is None else call.seqused_k
    if call.block_table is not None:
        return Packing(query_starts, None, key_lengths, call.block_table, call.k.shape[1], query_lengths, None)
    return Packing(query_starts, key_starts, key_lengths, None, 0, query_lengths, None)


def problem_of(call: FlashCall, packing: Packing | None) -> Problem:
    query, key, value = call.q, call.k, call.v
    if call.qv is not None:  # its product with the values is added to the scores
        query, key = torch.cat([query, call.qv], -1), torch.cat([key, value], -1)
    scale = query.shape[-1] ** -0.5 if call.softmax_scale is None else call.softmax_scale
    if query.dim() == 3:
        query = query.unsqueeze(0)
    if key.dim() == 3:
        key, value = key.unsqueeze(0), value.unsqueeze(0)
    pattern, softcap = band(call), float(call.softcap) if call.softcap > 0 else 0.0
    dropout = float(call.dropout_p) if call.dropout_p > 0 else 0.0
    # The causal kernel adds `slope * key` in the place of `-slope * distance`, and that shows in its log-sum-exp.
    is_shifted = False
    if call.alibi_slopes is not None and call.return_lse and pattern.after == 0:
        is_shifted = pattern.before is None or _is_past_all_keys(call, pattern.before)
    slopes = _slopes(call, query)
    return Problem(query, key, value, float(scale), dropout, None, pattern, packing, True, softcap, slopes, is_shifted)


def _slopes(call: FlashCall, query: Tensor) -> Tensor | None:
    slopes = call.alibi_slopes
    if slopes is None:
        return None
    if slopes.dim() == 2 and call.cu_seqlens_q is not None:
        slopes = slopes[sequence_of_each(query.shape[1], call.cu_seqlens_q)[0]]
    elif slopes.dim() == 2:
        slopes = slopes.unsqueeze(1)
    return slopes.detach().expand(query.shape[:-1]).unsqueeze(-1)


def attend(call: FlashCall, packing: Packing | None) -> tuple[Tensor, Tensor | None]:
    """The output, and the log-sum-exp if it is wanted: `[batch, head, query]`, or `[head, query]` when packed."""
    problem, is_packed = problem_of(call, packing), call.q.dim() == 3
    if not call.return_lse:
        out = traceable.attend(problem)
        return out.squeeze(0) if is_packed else out, None
    out, lse = traceable.attend_with_lse_and_autograd(problem)
    lse = lse.squeeze(-1).transpose(1, 2).float().contiguous()
    if not call.is_flash_3:  # flash-attn 2 marks a query that sees no key with plus infinity
        lse = lse.masked_fill(lse == -math.inf, math.inf)
    return (out.squeeze(0), lse.squeeze(0)) if is_packed else (out, lse)


def lse_by_sequence(lse: Tensor, call: FlashCall) -> Tensor:
    """`[sequence, head, longest]`, the layout of packed sequences before flash-attn 2.6."""
    assert call.cu_seqlens_q is not None
    tokens = call.cu_seqlens_q[:-1, None] + torch.arange(int(call.max_seqlen_q), device=lse.device)
    return lse[:, tokens.clamp(max=lse.shape[1] - 1)].transpose(0, 1).contiguous()


def combine(out_partial: Tensor, lse_partial: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Merge attention over several parts of the keys: `[part, batch, query, head, ...]`."""
    lse = lse_partial.logsumexp(0)
    weights = (lse_partial - lse).exp().nan_to_num(0).unsqueeze(-1)
    return torch.where(weights > 0, weights * out_partial, 0).sum(0).to(dtype), lse
