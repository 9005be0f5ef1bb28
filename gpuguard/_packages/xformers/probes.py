"""The doctor's probe of xformers' attention."""

import torch

from gpuguard._diagnosis.checks.probe_values import attention, compare


def xformers_attention(device: str) -> None:
    import xformers.ops

    compare(xformers.ops.memory_efficient_attention, attention, [(2, 64, 64)] * 3, device, torch.float16)
