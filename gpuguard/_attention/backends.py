"""What torch's own attention would do with some inputs, and whether that would work."""

import contextlib
import functools
import warnings
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from gpuguard._borrowing.state import borrowing
from gpuguard._compat.architectures import Target, parse_targets
from gpuguard._compat.attention import FIRST_FLASH, why_cutlass_unsupported
from gpuguard._compat.toolkits import Release


class Backend(IntEnum):
    """As in torch's SDPBackend, which has moved between releases."""

    NONE = -1
    MATH = 0
    FLASH = 1
    EFFICIENT = 2
    CUDNN = 3


def is_on_gpu(tensor: Tensor) -> bool:
    """Whether the card computes with it. With borrowed kernels, the card only holds it."""
    return tensor.is_cuda and borrowing.fault is None


def on_querys_gpu(query: Tensor) -> contextlib.AbstractContextManager[Any]:
    """torch picks a backend by the current card, whichever one the tensors are on."""
    return torch.cuda.device(query.device.index) if query.is_cuda else contextlib.nullcontext()


def choose(query: Tensor, *args: Any, **kwargs: Any) -> Backend:
    """The backend for all six positional arguments of scaled_dot_product_attention, and perhaps `enable_gqa`."""
    if not (query.is_cuda or query.is_cpu):
        return Backend.MATH
    # Straight to the kernel, so that the fake tensors of torch.compile get the answer that real ones would.
    key = torch._C.DispatchKey.CUDA if is_on_gpu(query) else torch._C.DispatchKey.CPU
    ask = functools.partial(torch.ops.aten._fused_sdp_choice.default._op_dk, key, query, *args, **kwargs)
    if torch._C._get_math_sdp_enabled():
        return Backend(ask())
    if is_on_gpu(query) and hasattr(torch._C, "_SDPAParams"):
        return Backend(ask()) if _any_takes(query, *args, **kwargs) else Backend.NONE
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # one for each backend that declines
        try:
            return Backend(torch._fused_sdp_choice(query, *args, **kwargs))
        except RuntimeError:
            return Backend.NONE


def _any_takes(*args: Any, enable_gqa: bool = False) -> bool:
    cuda = torch.backends.cuda
    make_parameters: Any = cuda.SDPAParams
    parameters = (
        make_parameters(*args, enable_gqa) if hasattr(cuda.SDPAParams, "enable_gqa") else make_parameters(*args)
    )
    tests = (getattr(cuda, f"can_use_{name}_attention", None) for name in ("flash", "efficient", "cudnn"))
    return any(test(parameters) for test in tests if test)


@functools.cache
def gpu_arch(device: torch.device | int) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return major * 10 + minor


def torch_cuda() -> Release | None:
    return Release.parse(torch.version.cuda) if torch.version.cuda else None


def torch_targets() -> tuple[Target, ...]:
    """Ask only once CUDA has started: the question bars CUDA in later forks."""
    return parse_targets(torch._C._cuda_getArchFlags() or "")


@functools.cache
def why_efficient_unsupported(device: torch.device | int, dtype: torch.dtype) -> str:
    """Why the memory-efficient backend must not run although torch chose it, or ""."""
    if torch.version.hip:
        return ""
    if lacks_dtype(device, dtype):
        return f"has no bfloat16 kernel below sm_{FIRST_FLASH}"
    return why_cutlass_unsupported(torch_targets(), gpu_arch(device), torch_cuda())


def lacks_dtype(device: torch.device | int, dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 and gpu_arch(device) < FIRST_FLASH


def works(backend: Backend, query: Tensor) -> bool:
    return (
        not why_efficient_unsupported(query.device, query.dtype)
        if backend is Backend.EFFICIENT
        else backend > Backend.NONE
    )


def has_fused_kernel(query: Tensor, *args: Any, **kwargs: Any) -> bool:
    backend = choose(query, *args, **kwargs)
    return backend > Backend.MATH and works(backend, query)
