"""CUDA's libdevice. The functions that round up, down or towards zero are left out, except for conversions."""

from __future__ import annotations

import functools
import math
import re

import torch
from torch import Tensor

from ..frontend.ir import Op
from .constants import Function
from .conversions import float_to_integer, unsigned_to_float
from .floats import fused_multiply_add
from .integers import multiply_high_unsigned, width, zero_extend


def _in_double(function: Function) -> Function:
    """For compositions, which would otherwise be less accurate than the function that they stand for."""
    return lambda first, *others: function(first.double(), *(other.double() for other in others))


def _round_half_away(x: Tensor) -> Tensor:
    whole = x.trunc()
    return torch.where((x - whole).abs() >= 0.5, whole + x.sign(), whole)


def _sin_pi(x: Tensor) -> Tensor:
    whole = x.round()
    return torch.sin((x - whole) * math.pi) * (1 - 2 * whole.remainder(2))


def _cos_pi(x: Tensor) -> Tensor:
    return _sin_pi(0.5 - x.fmod(2).abs())


def _cube_root(x: Tensor) -> Tensor:
    return x.abs().pow(1 / 3).copysign(x)


def _gamma(x: Tensor) -> Tensor:
    sign = torch.where(x < 0, _sin_pi(x).sign(), torch.ones_like(x).copysign(x))
    return x.lgamma().exp() * sign


def _remainder(x: Tensor, y: Tensor) -> Tensor:
    reduced = x.fmod(2 * y)
    return torch.where(y.isinf(), reduced, reduced - (reduced / y).round() * y)


def _scale(x: Tensor, exponent: Tensor) -> Tensor:
    third = (exponent / 3).trunc().clamp(-1000, 1000)  # 2**exponent itself may be out of range
    return x * third.exp2() * third.exp2() * (exponent - 2 * third).clamp(-1002, 1002).exp2()


def _exponent(x: Tensor) -> Tensor:
    special = torch.where(x == 0, -math.inf, x.abs())
    return torch.where(x.isfinite() & (x != 0), torch.frexp(x).exponent - 1, special)


def _norm(*components: Tensor) -> Tensor:
    return functools.reduce(torch.hypot, components)


def _count_ones(x: Tensor) -> Tensor:
    x = zero_extend(x)
    x = x - ((x >> 1) & 0x5555555555555555)
    x = (x & 0x3333333333333333) + ((x >> 2) & 0x3333333333333333)
    return (((x + (x >> 4)) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101) >> 56


def _leading_zeros(x: Tensor) -> Tensor:
    for step in range(width(x).bit_length() - 1):
        x = x | (x >> (1 << step))
    return _count_ones(~x)


def _reverse_bits(x: Tensor) -> Tensor:
    return functools.reduce(torch.bitwise_or, (((x >> bit) & 1) << (width(x) - 1 - bit) for bit in range(width(x))))


def _permute_bytes(low: Tensor, high: Tensor, selector: Tensor) -> Tensor:
    pool = zero_extend(low) | (high.long() << 32)
    picked = (((pool >> (((selector >> 4 * place) & 7) * 8)) & 0xFF) << 8 * place for place in range(4))
    return functools.reduce(torch.bitwise_or, picked)


def _multiply_high(a: Tensor, b: Tensor) -> Tensor:
    return multiply_high_unsigned(a, b) - (a < 0) * b - (b < 0) * a


_SAME_NAME = """acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1 floor fmod
hypot isinf isnan lgamma log log10 log1p log2 nextafter pow rsqrt signbit sin sinh sqrt tan tanh trunc"""
_ROUNDED: dict[str, Function] = {"add": torch.add, "sub": torch.sub, "mul": torch.mul, "div": torch.div}
_ROUNDED |= {"sqrt": torch.sqrt, "rcp": torch.reciprocal, "rsqrt": torch.rsqrt}
_FUNCTIONS: dict[str, Function] = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    **{f"{precision}{name}_rn": function for name, function in _ROUNDED.items() for precision in "fd"},
    **dict.fromkeys(("abs", "llabs", "fabs"), torch.abs),
    **dict.fromkeys(("rint", "nearbyint"), torch.round),
    **dict.fromkeys(("fma", "fma_rn", "fmaf_rn"), fused_multiply_add),
    **dict.fromkeys(("finite", "isfinite"), torch.isfinite),
    **dict.fromkeys(("ldexp", "scalbn"), _in_double(_scale)),
    **dict.fromkeys(("norm3d", "norm4d"), _norm),
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), lambda *components: _norm(*components).reciprocal()),
    **dict.fromkeys(("mulhi", "mul64hi"), _multiply_high),
    **dict.fromkeys(("umulhi", "umul64hi"), multiply_high_unsigned),
    "fdivide": torch.div,
    "fdim": lambda a, b: torch.where(a <= b, 0, a - b),
    "saturate": lambda x: x.nan_to_num(0).clamp(0, 1),
    "round": _round_half_away,
    "llround": lambda x: float_to_integer(_round_half_away(x), torch.int64, True),
    "llrint": lambda x: float_to_integer(x.round(), torch.int64, True),
    "remainder": _in_double(_remainder),
    "logb": _exponent,
    "ilogb": lambda x: float_to_integer(_exponent(x).masked_fill(x.isnan(), -math.inf), torch.int32, True),
    "powi": _in_double(torch.pow),
    "exp10": _in_double(lambda x: torch.pow(10, x)),
    "cbrt": _in_double(_cube_root),
    "rcbrt": _in_double(lambda x: 1 / _cube_root(x)),
    "sinpi": _in_double(_sin_pi),
    "cospi": _in_double(_cos_pi),
    "tgamma": _in_double(_gamma),
    "erfcx": torch.special.erfcx,
    "erfcinv": _in_double(lambda x: -torch.special.ndtri(x / 2) / math.sqrt(2)),
    "normcdf": _in_double(lambda x: torch.erfc(-x / math.sqrt(2)) / 2),
    "normcdfinv": torch.special.ndtri,
    "cyl_bessel_i0": torch.special.i0,
    "cyl_bessel_i1": torch.special.i1,
    "popc": _count_ones,
    "clz": _leading_zeros,
    "ffs": lambda x: _count_ones(x ^ (x - 1)) * (x != 0),
    "brev": _reverse_bits,
    "byte_perm": _permute_bytes,
    "mul24": lambda a, b: ((a << 8) >> 8) * ((b << 8) >> 8),
    "umul24": lambda a, b: (a & 0xFFFFFF) * (b & 0xFFFFFF),
    "hadd": lambda a, b: (a.long() + b) >> 1,
    "rhadd": lambda a, b: (a.long() + b + 1) >> 1,
    "uhadd": lambda a, b: (zero_extend(a) + zero_extend(b)) >> 1,
    "urhadd": lambda a, b: (zero_extend(a) + zero_extend(b) + 1) >> 1,
    "sad": lambda a, b, c: (a.long() - b).abs() + c,
    "usad": lambda a, b, c: (zero_extend(a) - zero_extend(b)).abs() + c,
    "double2loint": lambda x: x.view(torch.int64),
    "double2hiint": lambda x: x.view(torch.int64) >> 32,
    "hiloint2double": lambda high, low: ((high.long() << 32) | zero_extend(low)).view(torch.float64),
}
_ROUNDINGS = {"rn": torch.round, "rz": torch.trunc, "rd": torch.floor, "ru": torch.ceil}


def _conversion(name: str, dtype: torch.dtype) -> Function | None:
    if re.fullmatch(r"\w+_as_\w+", name):
        return lambda x: x.view(dtype).clone()
    if match := re.fullmatch(r"(?:float|double)2(u?)(?:int|ll)_(r[nzdu])", name):
        rounded, is_signed = _ROUNDINGS[match[2]], not match[1]
        return lambda x: float_to_integer(rounded(x), dtype, is_signed)
    if match := re.fullmatch(r"(u?)(?:int|ll|double)2(?:float|double)_rn", name):
        return (lambda x: unsigned_to_float(x, dtype)) if match[1] else (lambda x: x.to(dtype))
    return None


def function_for(op: Op) -> Function | None:
    if op.name != "tt.extern_elementwise" or not op.attributes["symbol"].startswith("__nv_"):
        return None
    name, dtype = op.attributes["symbol"].removeprefix("__nv_").removeprefix("fast_"), op.type.dtype
    function = _FUNCTIONS.get(name) or _FUNCTIONS.get(re.sub(r"(f|d|ll)$", "", name)) or _conversion(name, dtype)
    return function and (lambda *operands: function(*operands).to(dtype))
