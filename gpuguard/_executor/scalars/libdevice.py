"""CUDA's libdevice."""

import functools
import math
import re

import torch
from torch import Tensor

from ..frontend.ir import Op
from . import bessel, integers, rounding, special
from .constants import Function
from .conversions import float_to_integer
from .integers import zero_extend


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
    return special.lgamma(x).exp() * sign


def _remainder(x: Tensor, y: Tensor) -> Tensor:
    reduced = x.fmod(2 * y)
    return torch.where(y.isinf(), reduced, reduced - (reduced / y).round() * y)


def _scale(x: Tensor, exponent: Tensor) -> Tensor:
    third = (exponent / 3).trunc().clamp(-1000, 1000)  # 2**exponent itself may be out of range
    power, rest = rounding.power_of_two(third), rounding.power_of_two((exponent - 2 * third).clamp(-1002, 1002))
    return x * power * power * rest


def _exponent(x: Tensor) -> Tensor:
    limit = torch.where(x == 0, -math.inf, x.abs())
    return torch.where(x.isfinite() & (x != 0), torch.frexp(x).exponent - 1, limit)


def _norm(*components: Tensor) -> Tensor:
    return functools.reduce(torch.hypot, components)


def _upper_word(x: Tensor) -> Tensor:
    return (x.view(torch.int64) & -(2**32)).view(torch.float64)


def _permute_bytes(low: Tensor, high: Tensor, selector: Tensor) -> Tensor:
    pool = zero_extend(low) | (high.long() << 32)
    picked = (((pool >> (((selector >> 4 * place) & 7) * 8)) & 0xFF) << 8 * place for place in range(4))
    return functools.reduce(torch.bitwise_or, picked)


_SAME_NAME = """acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf exp expm1 floor fmod hypot isinf isnan
log log10 log1p log2 nextafter pow rsqrt signbit sin sinh tan tanh trunc"""
_FUNCTIONS: dict[str, Function] = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    **{name: getattr(special, name) for name in ("erfc", "erfcx", "erfinv", "exp2", "lgamma")},
    **{name: _in_double(getattr(bessel, name)) for name in ("j0", "j1", "jn", "y0", "y1", "yn")},
    **dict.fromkeys(("abs", "llabs", "fabs"), torch.abs),
    **dict.fromkeys(("rint", "nearbyint"), torch.round),
    **dict.fromkeys(("finite", "isfinite"), torch.isfinite),
    **dict.fromkeys(("ldexp", "scalbn"), _in_double(_scale)),
    **dict.fromkeys(("norm3d", "norm4d"), _norm),
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), lambda *components: _norm(*components).reciprocal()),
    **dict.fromkeys(("mulhi", "mul64hi"), integers.multiply_high_signed),
    **dict.fromkeys(("umulhi", "umul64hi"), integers.multiply_high_unsigned),
    "fma": rounding.fused_multiply_add,
    "sqrt": rounding.square_root,
    "frsqrt_rn": _in_double(lambda x: 1 / x.sqrt()),
    "rcp64h": lambda x: _upper_word(1 / _upper_word(x)),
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
    "erfcinv": _in_double(lambda x: -special.ndtri(x / 2) / math.sqrt(2)),
    "normcdf": _in_double(lambda x: special.erfc(-x / math.sqrt(2)) / 2),
    "normcdfinv": special.ndtri,
    "cyl_bessel_i0": special.i0,
    "cyl_bessel_i1": special.i1,
    "popc": integers.count_ones,
    "clz": integers.leading_zeros,
    "ffs": lambda x: integers.count_ones(x ^ (x - 1)) * (x != 0),
    "brev": integers.reverse_bits,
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
_KEEP_DTYPE = {*_SAME_NAME.split(), "exp2"} - {"isinf", "isnan", "signbit"}
_ROUNDINGS = {"rn": torch.round, "rz": torch.trunc, "rd": torch.floor, "ru": torch.ceil}


def _by_pattern(name: str, dtype: torch.dtype) -> Function | None:
    if re.fullmatch(r"\w+_as_\w+", name):
        return lambda x: x.view(dtype).clone()
    if match := re.fullmatch(r"(?:float|double)2(u?)(?:int|ll)_(r[nzdu])", name):
        rounded, is_signed = _ROUNDINGS[match[2]], not match[1]
        return lambda x: float_to_integer(rounded(x), dtype, is_signed)
    if match := re.fullmatch(r"(u?)(?:int|ll)2(?:float|double)_(r[nzdu])", name):
        is_signed, mode = not match[1], match[2]
        return lambda x: rounding.from_integer(x.long() if is_signed else zero_extend(x), dtype, is_signed, mode)
    if match := re.fullmatch(r"double2float_(r[nzdu])", name):
        return functools.partial(rounding.narrow, dtype=dtype, mode=match[1])
    if match := re.fullmatch(r"[fd]?(add|sub|mul|div|rcp|sqrt|fma)f?_(r[nzdu])", name):
        return functools.partial(rounding.OPERATIONS[match[1]], mode=match[2])
    return None


def function_for(op: Op) -> Function | None:
    if op.name != "tt.extern_elementwise" or not op.attributes["symbol"].startswith("__nv_"):
        return None
    name, dtype = op.attributes["symbol"].removeprefix("__nv_").removeprefix("fast_"), op.type.dtype
    function = _FUNCTIONS.get(name) or _FUNCTIONS.get(re.sub(r"(f|d|ll)$", "", name)) or _by_pattern(name, dtype)
    if function is None or (name.removesuffix("f") in _KEEP_DTYPE and op.operand_types[0].dtype is dtype):
        return function  # torch's own function can write its result in place
    return lambda *operands: function(*operands).to(dtype)
