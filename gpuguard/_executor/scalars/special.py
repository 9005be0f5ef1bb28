"""The functions that torch compiles for a card at their first use, with an NVRTC that may be the broken part."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from gpuguard._core.state import BoundedCache

from .constants import Function
from .rounding import power_of_two

_LOG2_E = math.log2(math.e)

_nvrtc_works: BoundedCache[torch.device, bool] = BoundedCache()


def has_nvrtc(device: torch.device) -> bool:
    if (known := _nvrtc_works.get(device)) is not None:
        return known
    try:
        torch.exp2(torch.zeros(1, dtype=torch.float32, device=device))
    except torch.cuda.OutOfMemoryError:
        raise
    except RuntimeError:
        return _nvrtc_works.remember(device, False)
    return _nvrtc_works.remember(device, True)


def _or_on_host(function: Function) -> Function:
    def compute(x: Tensor) -> Tensor:
        return function(x.cpu()).to(x.device) if x.is_cuda and not has_nvrtc(x.device) else function(x)

    return compute


def exp(x: Tensor, out: Tensor | None = None) -> Tensor:
    """In float32 a card computes 2 ** (x * log2(e)). On a CPU that also takes half the time of torch's own `exp`."""
    if x.is_cpu and x.dtype is torch.float32:
        return torch.mul(x, _LOG2_E, out=out).exp2_()
    return torch.exp(x, out=out)


def exp2(x: Tensor, out: Tensor | None = None) -> Tensor:
    """Attention kernels use it for every score, so it stays on the card. It is exact for whole numbers."""
    if not x.is_cuda or has_nvrtc(x.device):
        return torch.exp2(x, out=out)
    if x.dtype is torch.float64:
        x = x.clamp(-1100, 1100)
        whole = x.nan_to_num(0).round()
        result = ((x - whole) * math.log(2)).exp() * power_of_two(whole // 2) * power_of_two(whole - whole // 2)
    else:
        result = x.double().mul_(math.log(2)).exp_().to(x.dtype)
    return result if out is None else out.copy_(result)


erfc, erfinv, lgamma = map(_or_on_host, (torch.erfc, torch.erfinv, torch.lgamma))
erfcx, ndtri = map(_or_on_host, (torch.special.erfcx, torch.special.ndtri))
i0, i1 = map(_or_on_host, (torch.special.i0, torch.special.i1))
