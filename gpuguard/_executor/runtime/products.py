"""The torch calls behind matrix products."""

import functools

import torch
from torch import Tensor

from gpuguard._core.state import BoundedCache

_TENSOR_CORES_SINCE = {torch.float16: (7, 0), torch.bfloat16: (8, 0), torch.float32: (8, 0)}
_half_products: BoundedCache[tuple[torch.device, torch.dtype], bool] = BoundedCache()


@functools.cache
def _has_tensor_cores(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= _TENSOR_CORES_SINCE[dtype]


def _matmul_precision(device: torch.device) -> str:
    """What the program has allowed torch to do to float32 operands: "ieee", "tf32" or "bf16"."""
    if device.type == "cuda" and not _has_tensor_cores(device, torch.float32):
        return "ieee"
    getter = getattr(torch._C, "_get_fp32_precision_getter", None)
    if getter and device.type in ("cpu", "cuda"):
        return str(getter("cuda" if device.type == "cuda" else "mkldnn", "matmul")).replace("none", "ieee")
    setting = torch.get_float32_matmul_precision()
    return "ieee" if setting == "highest" else "bf16" if setting == "medium" and device.type == "cpu" else "tf32"


def multiply(a: Tensor, b: Tensor, allows_tf32: bool) -> Tensor:
    """torch's precision setting is global and does not apply to Triton, so where it would lose bits, go round it."""
    if a.dtype is torch.float32 and _matmul_precision(a.device) not in ("ieee", "tf32" if allows_tf32 else ""):
        return multiply_in_parts(a, b) if a.is_cuda else torch.matmul(a.double(), b.double()).float()
    return torch.matmul(a, b)


def _tf32_parts(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Three numbers that TF32 holds exactly, and whose sum is `x`. Infinity and NaN stay in the first."""
    high = torch.where(x.isnan(), x, (x.view(torch.int32) & ~0x1FFF).view(torch.float32))
    rest = (x - high).nan_to_num_(0, 0, 0)
    middle = (rest.view(torch.int32) & ~0x1FFF).view(torch.float32)
    return high, middle, rest - middle


def multiply_in_parts(a: Tensor, b: Tensor) -> Tensor:
    """A float32 product from six in TF32. Most GPUs take 32 or 64 times as long for one in float64."""
    left, right = _tf32_parts(a), _tf32_parts(b)
    small = (torch.matmul(left[i], right[j]) for i, j in ((0, 2), (2, 0), (1, 1), (0, 1), (1, 0)))
    return functools.reduce(Tensor.add_, small).nan_to_num_(0, 0, 0).add_(torch.matmul(left[0], right[0]))


def has_half_products(device: torch.device, dtype: torch.dtype) -> bool:
    """Can torch multiply this dtype on the tensor cores, and give the sums in float32? It can from 2.8 on."""
    if dtype not in (torch.float16, torch.bfloat16) or not _has_tensor_cores(device, dtype):
        return False
    if (known := _half_products.get((device, dtype))) is not None:
        return known
    sample = torch.zeros(1, 16, 16, dtype=dtype, device=device)
    try:
        multiply_halves(sample, sample)
    except torch.cuda.OutOfMemoryError:
        raise
    except (TypeError, RuntimeError):
        return _half_products.remember((device, dtype), False)
    return _half_products.remember((device, dtype), True)


def multiply_halves(a: Tensor, b: Tensor) -> Tensor:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (x.expand(*batch, -1, -1).flatten(0, -3) for x in (a, b))
    product: Tensor = torch.bmm(a, b, out_dtype=torch.float32)  # type: ignore[call-overload, call-arg, unused-ignore]
    return product.view(*batch, *product.shape[1:])
