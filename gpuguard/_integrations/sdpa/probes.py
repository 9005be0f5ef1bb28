"""The doctor's probe of torch's attention."""

import torch

from gpuguard._diagnosis.checks.probe_values import attention, compare


def sdpa_attention(device: str) -> None:
    for dtype in (torch.float16, torch.bfloat16) if device == "cuda" else (torch.float32,):
        compare(torch.nn.functional.scaled_dot_product_attention, attention, [(1, 2, 64, 64)] * 3, device, dtype)
