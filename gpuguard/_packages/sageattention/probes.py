"""The doctor's probe of SageAttention."""

from __future__ import annotations

import importlib

import torch
from torch import Tensor

from gpuguard._diagnosis.checks.probe_values import attention, compare


def sage_attention(device: str) -> None:
    """Sage has no backward pass. It rounds to 8 bits, which the tolerance of bfloat16 allows for."""
    sageattn = importlib.import_module("sageattention").sageattn

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        out: Tensor = sageattn(query.half(), key.half(), value.half())
        return out

    compare(attend, attention, [(1, 2, 128, 64)] * 3, device, torch.bfloat16, with_gradients=False)
