"""The checks of flash_api.cpp, with its messages, since programs and people search for those.

Its limits on the card, the dtype and the head size are left out: those are what the fallback is for.
Dynamo traces this module.
"""

import torch
from torch import Tensor

from gpuguard._attention.arguments import DTYPES, require

from .call import FlashCall, is_float8


def validate(call: FlashCall) -> None:
    q, k, v = call.q, call.k, call.v
    if call.has_cache:
        require(k.dim() and k.stride(-1) == 1, "k_cache must have contiguous last dimension", AssertionError)
        require(v.dim() and v.stride(-1) == 1, "v_cache must have contiguous last dimension", AssertionError)
    is_supported = q.dtype in DTYPES or (call.is_flash_3 and is_float8(q.dtype))
    require(is_supported, "FlashAttention only support fp16 and bf16 data type")
    require(k.dtype == q.dtype, "query and key must have the same dtype")
    require(v.dtype == q.dtype, "query and value must have the same dtype")
    _beside_query(call, "k", k)
    _beside_query(call, "v", v)
    _check_lengths(call)
    _check_shapes(call)
    _check_options(call)
    if call.has_cache:
        _check_new_keys(call)
        _check_rotary(call)


def _beside_query(call: FlashCall, name: str, tensor: Tensor) -> None:
    require(tensor.device == call.q.device, f"{name} must be on CUDA" if call.q.is_cuda else "q must be on CUDA")


def _check_index(call: FlashCall, name: str, tensor: Tensor | None, spare: int = 0) -> None:
    if tensor is not None:
        require(tensor.dtype == torch.int32, f"{name} must have dtype int32")
        _beside_query(call, name, tensor)
        is_one_each = tensor.dim() == 1 and tensor.shape[0] == call.batch_size() + spare
        require(is_one_each, f"{name} must have shape (batch_size{' + 1' if spare else ''})")


def _check_lengths(call: FlashCall) -> None:
    is_vector = call.cu_seqlens_q is None or call.cu_seqlens_q.dim() == 1
    require(is_vector, "cu_seqlens_q must have shape (batch_size + 1)")
    _check_index(call, "cu_seqlens_q", call.cu_seqlens_q, 1)
    _check_index(call, "cu_seqlens_k", call.cu_seqlens_k, 1)
    _check_index(call, "cu_seqlens_k_new", call.cu_seqlens_k_new, 1)
    _check_index(call, "seqused_q", call.seqused_q)
    _check_index(call, "seqused_k", call.seqused_k)
    _check_index(call, "seqlens_k", call.cache_seqlens if isinstance(call.cache_seqlens, Tensor) else None)
    _check_index(call, "leftpad_k", call.cache_leftpad)
    _check_index(call, "cache_batch_idx", call.cache_batch_idx)
    _check_index(call, "seqlens_rotary", call.rotary_seqlens)
    require(call.batch_size() > 0, "batch size must be positive")
    if (table := call.block_table) is not None:
        require(call.is_flash_3 or call.cache_batch_idx is None, "Paged KVcache does not support cache_batch_idx")
        is_alone = call.is_flash_3 or call.cache_leftpad is None
        require(is_alone, "We don't support Paged KV and leftpad_k running at the same time yet")
        _beside_query(call, "block_table", table)
        require(table.dtype == torch.int32, "block_table must have dtype torch.int32")
        is_one_each = table.dim() == 2 and (call.cache_batch_idx is not None or table.shape[0] == call.batch_size())
        require(is_one_each, "block_table must have shape (batch_size, max_num_blocks_per_seq)")


def _check_shapes(call: FlashCall) -> None:
    q, k, v, is_paged = call.q, call.k, call.v, call.block_table is not None
    is_packed = call.cu_seqlens_q is not None
    rows = "total_q" if is_packed else "batch_size, seqlen_q"
    kind = IndexError if q.dim() < (3 if is_packed else 4) else RuntimeError
    require(q.dim() == (3 if is_packed else 4), f"q must have shape ({rows}, num_heads, head_size)", kind)

    are_keys_packed = call.cu_seqlens_k is not None and not is_paged
    dense_rows = "batch_size_c, seqlen_k" if call.has_cache else "batch_size, seqlen_k"
    rows = "num_blocks, page_block_size" if is_paged else "total_k" if are_keys_packed else dense_rows
    suffix, size = ("cache", "head_size_og") if call.has_cache else ("", "head_size")
    wrong_shape = f"{suffix} must have shape ({rows}, num_heads_k, {size})"
    require(k.dim() == (3 if are_keys_packed else 4), "k" + wrong_shape)
    is_divisor = k.shape[-2] > 0 and q.shape[-2] % k.shape[-2] == 0
    require(is_divisor, "Number of heads in key/value must divide number of heads in query")
    require(k.shape[-1] == q.shape[-1] and q.shape[-1] > 0, "k" + wrong_shape)
    if call.has_cache and not is_paged and call.cache_batch_idx is None:
        require(k.shape[0] >= call.batch_size(), "k" + wrong_shape)
    elif not (call.has_cache or is_packed):
        require(k.shape[0] == q.shape[0], "k" + wrong_shape)
    require(v.shape[:-1] == k.shape[:-1] and (call.is_flash_3 or v.shape[-1] == k.shape[-1]), "v" + wrong_shape)
    if is_paged and not call.is_flash_3:
        require(k.shape[1] % 256 == 0, "Paged KV cache block size must be divisible by 256")
    if (qv := call.qv) is not None:
        require(qv.dtype == q.dtype, "q_v must have the same dtype as query")
        _beside_query(call, "q_v", qv)
        require(qv.shape == (*q.shape[:-1], v.shape[-1]), "q_v must have the shape of q, with the head size of v")


def _check_options(call: FlashCall) -> None:
    require(call.dropout_p < 1, "Expected p_dropout < 1.f to be true, but got false.")
    require(call.softcap <= 0 or call.dropout_p == 0, "Softcapping does not support dropout for now")
    if (slopes := call.alibi_slopes) is not None:
        require(slopes.dtype == torch.float32, "ALiBi slopes must have dtype fp32")
        _beside_query(call, "alibi_slopes", slopes)
        heads = call.q.shape[-2]
        fits = slopes.shape == ((heads,) if slopes.dim() == 1 else (call.batch_size(), heads))
        require(fits, "alibi_slopes must have shape (num_heads) or (batch_size, num_heads)")


def _check_new_keys(call: FlashCall) -> None:
    k, v = call.k_new, call.v_new
    if k is None:
        return
    require(v is not None, "If key is supplied, value must also be passed in")
    assert v is not None
    require(call.cache_seqlens is not None, "If key is supplied, seqlens_k must also be passed in")
    fits = call.cu_seqlens_q is not None or call.q.shape[1] <= call.capacity()
    require(fits, "If key is supplied, it must have seqlen <= the seqlen of the KV cache")
    require(k.dtype == call.q.dtype, "Key must have the same dtype as query")
    require(v.dtype == call.q.dtype, "Value must have the same dtype as query")
    _beside_query(call, "k", k)
    _beside_query(call, "v", v)
    wrong_shape = " must have shape (batch_size, seqlen_knew, num_heads_k, head_size_og)"
    is_packed = call.cu_seqlens_k_new is not None
    require(k.dim() == (3 if is_packed else 4) and (is_packed or k.shape[0] == call.batch_size()), "k" + wrong_shape)
    require(k.shape[-2:] == call.k.shape[-2:], "k" + wrong_shape)
    require(v.shape == (*k.shape[:-1], call.v.shape[-1]), "v" + wrong_shape)


def _check_rotary(call: FlashCall) -> None:
    cos, sin = call.rotary_cos, call.rotary_sin
    if cos is None:
        return
    needs_keys = "If rotary cos/sin are provided, new key / value to be appended to KV cache must also be provided"
    require(call.k_new is not None, needs_keys)
    _beside_query(call, "rotary_cos", cos)
    require(cos.dim() == 2, "rotary_cos must have shape (seqlen_ro, params.rotary_dim / 2)")
    require(2 * cos.shape[1] <= call.q.shape[-1], "rotary_dim must be <= headdim")
    require(cos.shape[1] % 8 == 0, "Only rotary dimensions divisible by 16 are currently supported")
    require(cos.shape[0] >= call.capacity(), "cos/sin seqlen must be at least the seqlen of KV cache")
    require(sin is not None, "If rotary cos is provided, rotary sin must also be provided")
    assert sin is not None
    _beside_query(call, "rotary_sin", sin)
    require(sin.shape == cos.shape, "rotary_sin must have shape (seqlen_ro, params.rotary_dim / 2)")
    require(cos.dtype == sin.dtype == call.q.dtype, "rotary_cos must have the same dtype as query")
