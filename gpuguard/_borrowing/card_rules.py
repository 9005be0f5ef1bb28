"""What a card rejects and the CPU would take. To accept it would hide a bug until the machine was repaired."""

import functools
import re

import torch
from torch import Tensor

from .operators import Arguments, Operator, tensors_in

_MAY_BE_ON_HOST = {"input_lengths", "target_lengths", "cpu_nested_shape_example", "lr"}
_INDEXES = re.compile(r"index|_index_put_impl_")
_LACKS_INTEGERS = re.compile(
    r"(mm|bmm|addmm|addbmm|baddbmm|addmv|dot|vdot)_?|_?convolution|(avg|max)_pool[23]d(_with_indices)?"
    r"|_?upsample_bi(linear|cubic)2d(_aa)?|native_dropout(_backward)?"
)
_LACKS_HALF = re.compile(r"(igammac?|histc)_?")
_TAKES_ONE_TYPE = re.compile(r"native_(layer|group)_norm|_?convolution")
_TRANSFORMS = re.compile(r"_fft_(r2c|c2c|c2r)")


def device_of(operator: Operator, arguments: Arguments, cards: list[Tensor]) -> torch.device:
    """The card that a call runs on. Raises for tensors that are elsewhere."""
    if not cards:
        return torch.empty(0, device=arguments.get("device") or "cuda").device
    device = cards[0].device
    for name, value in arguments.items():
        for tensor in tensors_in(value):
            if tensor.device != device and not (tensor.is_cpu and _may_be_on_host(operator, name, tensor)):
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two devices, "
                    f"{device} and {tensor.device}! (when checking argument {name} of {operator.qualified_name})"
                )
    return device


def _may_be_on_host(operator: Operator, name: str, tensor: Tensor) -> bool:
    if not operator.is_torchs:  # only its own kernel knows
        return True
    if name in operator.written:
        return False
    return tensor.dim() == 0 or name in _MAY_BE_ON_HOST or (name == "indices" and operator.is_among(_INDEXES))


def check_types(operator: Operator, arguments: Arguments, cards: list[Tensor]) -> None:
    if not cards:
        return
    dtype = cards[0].dtype
    is_integer, is_half = not (dtype.is_floating_point or dtype.is_complex), dtype in (torch.float16, torch.bfloat16)
    if (is_integer and operator.is_among(_LACKS_INTEGERS)) or (is_half and operator.is_among(_LACKS_HALF)):
        if all(tensor.numel() for tensor in cards[:2]):
            raise NotImplementedError(f'"{operator.name}_cuda" not implemented for {dtype}')
    elif is_half and operator.is_among(_TAKES_ONE_TYPE):
        if other := next((tensor.dtype for tensor in cards if tensor.dtype is not dtype), None):
            raise RuntimeError(f"expected scalar type {dtype} but found {other}")
    elif dtype is torch.bfloat16 and operator.is_among(_TRANSFORMS) and not _transforms_bfloat16():
        raise RuntimeError(f"cuFFT does not take {dtype}")
    elif dtype in (torch.float16, torch.complex32) and operator.is_among(_TRANSFORMS):
        sizes = [cards[0].shape[dim] for dim in arguments["dim"]]
        sizes[-1:] = [arguments["last_dim_size"]] if "last_dim_size" in arguments else sizes[-1:]
        if any(size & (size - 1) for size in sizes):
            raise RuntimeError(f"cuFFT takes only sizes that are powers of two in half precision, but got {sizes}")


@functools.cache
def _transforms_bfloat16() -> bool:
    """Later releases do, and their meta device agrees with a card."""
    try:
        torch.fft.rfft(torch.empty(2, dtype=torch.bfloat16, device="meta"))
    except RuntimeError:
        return False
    return True
