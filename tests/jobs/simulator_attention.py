"""Packed attention on the simulated card, against one masked softmax over all tokens in float64."""

import itertools

import pytest
import torch
from torch.testing import assert_close

aten = torch.ops.aten
QUERIES, KEYS, HEADS, WIDTH = [3, 1, 6], [5, 2, 6], 2, 32


def starts(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cuda")


def compare(attention, mask, key_heads=HEADS, gradients=True):
    """`attention` takes and gives (1, tokens, heads, width). `mask` is added to the scores."""
    torch.manual_seed(0)
    shapes = [(mask.shape[0], HEADS), *[(mask.shape[1], key_heads)] * 2]
    operands = [torch.randn(1, *shape, WIDTH).half() for shape in shapes]
    wide = [operand.double().requires_grad_() for operand in operands]
    query, key, value = (operand.transpose(1, 2) for operand in wide)
    expected = ((query @ key.mT / WIDTH**0.5 + mask).softmax(-1) @ value).transpose(1, 2)
    on_card = [operand.cuda().requires_grad_(gradients) for operand in operands]
    result = attention(*on_card)
    close = {"atol": 4e-3, "rtol": 4e-3, "check_dtype": False, "check_device": False}
    assert_close(result, expected, **close)
    if gradients:
        weights = torch.randn(expected.shape).half()
        found = torch.autograd.grad(result, on_card, weights.cuda())
        assert_close(found, torch.autograd.grad(expected, wide, weights.double()), **close)


def block_mask(causal, from_top_left=False):
    blocks = [torch.ones(lengths) for lengths in zip(QUERIES, KEYS, strict=True)]
    if causal:
        blocks = [block.tril(0 if from_top_left else block.shape[1] - block.shape[0]) for block in blocks]
    return torch.block_diag(*blocks).log()


def packed_attention_is_right():
    is_old = torch.__version__ < "2.2"  # with FlashAttention 1
    packing = starts(QUERIES), starts(KEYS)

    def flash(causal, longest=6):
        def attention(*operands):
            packed = [operand[0] for operand in operands]
            return aten._flash_attention_forward(*packed, *packing, longest, 6, 0.0, causal, False)[0][None]

        return attention

    def efficient(causal):
        longest = [6] if is_old else [6, 6]
        return lambda *qkv: aten._efficient_attention_forward(*qkv, None, *packing, *longest, 0.0, 2 * causal, True)[0]

    for causal in (False, True):
        compare(flash(causal), block_mask(causal, from_top_left=is_old), key_heads=HEADS if is_old else 1)
        compare(efficient(causal), block_mask(causal), gradients=not is_old)
    with pytest.raises(RuntimeError, match="max_seqlen_q"):
        compare(flash(True, longest=5), block_mask(True))


def vllms_paged_attention_is_right():
    """vLLM is in no lane, so its two operators are declared here, with the parameters that matter and no kernel."""
    cache, flash = (torch.library.Library(name, "FRAGMENT") for name in ("_C_cache_ops", "_vllm_fa2_C"))
    cache.define(
        "reshape_and_cache_flash(Tensor key, Tensor value, Tensor key_cache, Tensor value_cache, Tensor slot_mapping,"
        " str kv_cache_dtype) -> ()"
    )
    cache.impl("reshape_and_cache_flash", lambda *_: None, "CUDA")
    flash.define(
        "varlen_fwd(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor seqused_k, Tensor block_table,"
        " float p_dropout, bool is_causal, float softcap) -> Tensor[]"
    )
    flash.impl("varlen_fwd", lambda q, *_: [torch.empty_like(q), q.new_empty(HEADS, len(q)).float()], "CUDA")
    pages, size = [[4, 1], [0, 0], [2, 3]], 4
    slots = [row[i // size] * size + i % size for row, length in zip(pages, KEYS, strict=True) for i in range(length)]

    def attention(query, key, value):
        caches = torch.full((2, 5, size, 1, WIDTH), torch.nan, dtype=torch.half, device="cuda")
        torch.ops._C_cache_ops.reshape_and_cache_flash(key[0], value[0], *caches, torch.tensor(slots).cuda(), "auto")
        tables = starts(QUERIES), torch.tensor(KEYS).cuda(), torch.tensor(pages).cuda()
        return torch.ops._vllm_fa2_C.varlen_fwd(query[0], *caches, *tables, 0.0, True, 0.0)[0][None]

    compare(attention, block_mask(causal=True), key_heads=1, gradients=False)


def xformers_block_diagonal_biases_are_right():
    from xformers import ops

    if not hasattr(ops, "memory_efficient_attention"):  # it has moved to mslk
        return
    fmha, biases = ops.fmha, ops.fmha.attn_bias
    blocks = biases.BlockDiagonalMask.from_seqlens(QUERIES, KEYS)
    causal = biases.BlockDiagonalCausalMask.from_seqlens(QUERIES)
    padded = biases.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(QUERIES, 8, KEYS)
    cases = [blocks, blocks.make_causal_from_bottomright(), causal, causal.make_local_attention(2), padded]
    for bias, family in itertools.product(cases, (fmha.flash, fmha.cutlass)):
        if type(bias) not in family.FwOp.SUPPORTED_ATTN_BIAS_TYPES:
            continue
        mask = bias.materialize((sum(QUERIES), bias.k_seqinfo.seqstart_py[-1]))
        operators = family.FwOp, family.BwOp

        def attention(*operands, bias=bias, operators=operators):
            return ops.memory_efficient_attention(*operands, bias, op=operators)

        compare(attention, mask, gradients=type(bias) in family.BwOp.SUPPORTED_ATTN_BIAS_TYPES)
