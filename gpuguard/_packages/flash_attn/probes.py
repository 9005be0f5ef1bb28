"""The doctor's probe of FlashAttention."""

from __future__ import annotations

import importlib
import importlib.util

import torch
from torch import Tensor

from gpuguard._diagnosis.checks.probe_values import attention, compare


def flash_attention(device: str) -> None:
    """flash-attn 2 if it is installed, and else FlashAttention 3."""
    module = importlib.import_module("flash_attn" if importlib.util.find_spec("flash_attn") else "flash_attn_interface")

    def attend(*inputs: Tensor) -> Tensor:
        result = module.flash_attn_func(*(tensor.unsqueeze(2) for tensor in inputs))
        out: Tensor = result[0] if isinstance(result, tuple) else result
        return out.squeeze(2)

    compare(attend, attention, [(2, 64, 64)] * 3, device, torch.float16)
