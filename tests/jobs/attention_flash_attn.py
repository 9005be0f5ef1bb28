"""A program that imports xformers beside a flash-attn that does not fit."""

import importlib.util

import torch

import gpuguard  # noqa: F401
from tests.attention import reference


def attend():
    from xformers.ops import MemoryEfficientAttentionFlashAttentionOp, memory_efficient_attention

    inputs = reference.random(1, 16, 2, 64, dtype=torch.float16, device="cuda")
    reference.assert_matches(
        lambda *qkv: memory_efficient_attention(*qkv, op=MemoryEfficientAttentionFlashAttentionOp), inputs
    )
    assert importlib.util.find_spec("flash_attn")
