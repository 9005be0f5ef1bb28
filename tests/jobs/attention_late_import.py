"""A program that took xformers' function, and started CUDA, before it imported the guard."""

import torch
from torch.nn.functional import scaled_dot_product_attention
from xformers.ops import memory_efficient_attention

from tests.attention import reference


def attend():
    inputs = reference.random(1, 16, 2, 64, dtype=torch.bfloat16, device="cuda")
    torch.backends.cuda.enable_math_sdp(False)

    import gpuguard  # noqa: F401

    reference.assert_matches(memory_efficient_attention, inputs)
    reference.assert_matches(
        lambda *qkv: scaled_dot_product_attention(*(t.transpose(1, 2) for t in qkv)).transpose(1, 2), inputs
    )
