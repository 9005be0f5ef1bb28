"""The torch calls behind matrix products."""

from __future__ import annotations

import torch
from torch import Tensor


def _matmul_precision(device: torch.device) -> str:
    """What the program has allowed torch to do to float32 operands: "ieee", "tf32" or "bf16"."""
    getter = getattr(torch._C, "_get_fp32_precision_getter", None)
    if getter and device.type in ("cpu", "cuda"):
        return str(getter("cuda" if device.type == "cuda" else "mkldnn", "matmul")).replace("none", "ieee")
    setting = torch.get_float32_matmul_precision()
    return "ieee" if setting == "highest" else "bf16" if setting == "medium" and device.type == "cpu" else "tf32"


def multiply(a: Tensor, b: Tensor, allows_tf32: bool) -> Tensor:
    """torch's precision setting is global and does not apply to Triton, so where it would lose bits, go round it."""
    if a.dtype is torch.float32 and _matmul_precision(a.device) not in ("ieee", "tf32" if allows_tf32 else ""):
        return torch.matmul(a.double(), b.double()).float()
    return torch.matmul(a, b)


def pick_tiles(grid: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return grid.transpose(1, 2)[rows, columns]
