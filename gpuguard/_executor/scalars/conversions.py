"""Casts, with the rounding and saturation of an NVIDIA card."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..frontend.ir import CARRIERS, FLOAT8, Op
from . import rounding
from .constants import INTEGER_OF_SIZE, Function
from .integers import zero_extend

_TOWARDS_ZERO = 0  # tt.fp_to_fp's rounding


@dataclass(frozen=True)
class Convert:
    """torch's own cast. Like torch's functions it takes `out=`, so that it can be part of a store."""

    dtype: torch.dtype

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return x.to(self.dtype, copy=True) if out is None else out.copy_(x)


def decode(x: Tensor, element: str) -> Tensor:
    """A float's carrier as a tensor that torch can compute with."""
    return x.view(FLOAT8[element]).float() if element in FLOAT8 else x


def encode(x: Tensor, element: str) -> Tensor:
    """Round to the nearest value of a float type. fp8 saturates, where torch would give NaN or infinity."""
    if element not in FLOAT8:
        return rounding.narrow(x, CARRIERS[element])
    largest = torch.finfo(FLOAT8[element]).max
    return rounding.for_narrowing(x).clamp(-largest, largest).to(FLOAT8[element]).view(torch.int8)


def decode_float4(codes: Tensor) -> Tensor:
    """e2m1, from the low four bits: 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with a sign."""
    codes = codes.to(torch.int16)
    return (((codes & 7) << 9) | ((codes & 8) << 12)).view(torch.float16).float() * 2**14


def encode_float4(x: Tensor) -> Tensor:
    """Round to the nearest e2m1, with ties to even. It saturates, and NaN gives the largest."""
    size = x.abs().nan_to_num(6).clamp(max=6)
    code = torch.where(size < 2, (size * 2).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4))
    return code.long() | (x.signbit() & ~x.isnan()) * 8


def decode_exponent(codes: Tensor) -> Tensor:
    """e8m0, the scale of the microscaling formats: 2 ** (code - 127), or NaN for 255."""
    codes = codes.int() & 0xFF
    return (codes << 23).clamp(min=1 << 22).view(torch.float32).masked_fill(codes == 255, math.nan)


def _encode_towards_zero(x: Tensor, element: str) -> Tensor:
    nearest = encode(x, element)
    bits = nearest.view(INTEGER_OF_SIZE[nearest.element_size()])
    return (bits - (decode(nearest, element).abs() > x.abs()).to(bits.dtype)).view(nearest.dtype)


def float_to_integer(x: Tensor, dtype: torch.dtype, is_signed: bool) -> Tensor:
    """Truncate. As on the card NaN gives 0, and the result saturates at 32 or 64 bits before it is narrowed."""
    x = x.double().nan_to_num(0)
    if dtype is not torch.int64:
        return x.clamp_(*((-(2**31), 2**31 - 1) if is_signed else (0, 2**32 - 1))).long().to(dtype)
    if is_signed:
        return x.clamp(-(2.0**63), 2.0**63 - 1024).long().masked_fill_(x >= 2.0**63, 2**63 - 1)
    wrapped = torch.where(x >= 2.0**63, x - 2.0**64, x.clamp(min=0))
    return wrapped.clamp_(max=2.0**63 - 1024).long().masked_fill_(x >= 2.0**64, -1)


def unsigned_to_float(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype is not torch.int64:
        return zero_extend(x).to(dtype)
    halved = ((x >> 1) & (2**63 - 1)) | (x & 1)  # the lost bit still takes part in the rounding
    return torch.where(x < 0, halved.to(dtype) * 2, x.to(dtype))


def function_for(op: Op) -> Function | None:
    if len(op.operands) != 1 or len(op.results) != 1:
        return None
    source, target, dtype = op.operand_types[0].element, op.type.element, op.type.dtype
    match op.name:
        case "arith.extf" | "arith.truncf" | "tt.fp_to_fp":
            if op.attributes.get("rounding") == _TOWARDS_ZERO:
                return lambda x: _encode_towards_zero(decode(x, source), target)
            if source in FLOAT8 or target in FLOAT8 or (source == "f64" and dtype.itemsize == 2):
                return lambda x: encode(decode(x, source), target)
            return Convert(dtype)
        case "arith.sitofp" | "arith.uitofp" if target in FLOAT8:
            is_signed = op.name == "arith.sitofp"
            return lambda x: encode(x.float() if is_signed else unsigned_to_float(x, torch.float32), target)
        case "arith.extsi" | "arith.sitofp":
            return (lambda x: (-x.to(torch.int8)).to(dtype)) if source == "i1" else Convert(dtype)
        case "arith.extui" | "arith.uitofp" if source == "i1":
            return Convert(dtype)
        case "arith.extui":
            return lambda x: zero_extend(x, dtype)
        case "arith.uitofp":
            return lambda x: unsigned_to_float(x, dtype)
        case "arith.trunci":
            return (lambda x: (x & 1).bool()) if target == "i1" else Convert(dtype)
        case "arith.fptosi" | "arith.fptoui":
            return lambda x: float_to_integer(decode(x, source), dtype, op.name == "arith.fptosi")
    return None
