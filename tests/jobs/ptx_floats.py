"""The interpreter's floating-point instructions, against NumPy, and against exact fractions for their rounding."""

import itertools
import math
import operator
from fractions import Fraction

import numpy as np

from tests.jobs.ptx_integers import TYPES as INTEGERS
from tests.jobs.ptx_integers import samples as integer_samples
from tests.jobs.ptx_support import Case, check

TYPES = {"f16": np.dtype("f2"), "f32": np.dtype("f4"), "f64": np.dtype("f8")}
TO_INTEGER = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}
random = np.random.default_rng(0)
np.seterr(all="ignore")


def ordinary(dtype, count=200):
    return (random.standard_normal(count) * 2.0 ** random.integers(-6, 6, count)).astype(dtype)


def samples(dtype, count):
    """Every combination of the edges, and then ordinary values."""
    limits = np.finfo(dtype)
    edges = [0.0, -0.0, 1, -2.5, limits.smallest_subnormal, -limits.tiny, limits.max, np.inf, -np.inf, np.nan]
    columns = np.array(list(itertools.product(edges, repeat=count)), dtype).T
    return [np.concatenate([column, ordinary(dtype)]) for column in columns]


def rounded(exact, rounding, fraction_bits, least_exponent):
    """To a format with no largest value."""
    exponent = math.frexp(exact)[1] - 1
    exponent -= abs(exact) < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, least_exponent) - fraction_bits)
    return math.copysign(TO_INTEGER[rounding](exact / unit) * unit, exact)


def exactly(function, rounding, dtype, *sources):
    limits, columns = np.finfo(dtype), [map(Fraction, source.tolist()) for source in sources]
    return np.array([rounded(each, rounding, limits.nmant, limits.minexp) for each in map(function, *columns)], dtype)


def fused(a, b, c):
    return a * b + c


def flushed(values):
    return np.where(abs(values) < np.finfo(values.dtype).tiny, np.copysign(0, values), values).astype(values.dtype)


def arithmetic_cases(name, dtype):
    a, b = samples(dtype, 2)
    for mnemonic, function in {"add": np.add, "sub": np.subtract, "mul": np.multiply}.items():
        yield Case(f"{mnemonic}.{name}", function(a, b), (a, b))
    yield Case(f"neg.{name}", -a, (a,))
    yield Case(f"abs.{name}", abs(a), (a,))
    are_zeros = (a == 0) & (b == 0)  # the manual puts -0 below +0, and NumPy does not
    yield Case(f"min.{name}", np.where(are_zeros, -(-a - b), np.fmin(a, b)), (a, b))
    yield Case(f"max.{name}", np.where(are_zeros, a + b, np.fmax(a, b)), (a, b))
    is_unordered = np.isnan(a) | np.isnan(b)
    for comparison in ("eq", "ne", "lt", "le", "gt", "ge"):
        holds = getattr(operator, comparison)(a, b)
        yield Case(f"setp.{comparison}.{name}", holds & ~is_unordered, (a, b))
        yield Case(f"setp.{comparison}u.{name}", holds | is_unordered, (a, b))
    yield Case(f"setp.nan.{name}", is_unordered, (a, b))
    if name != "f16":
        yield Case(f"div.rn.{name}", a / b, (a, b))
        yield Case(f"rcp.rn.{name}", 1 / a, (a,))
        yield Case(f"sqrt.rn.{name}", np.sqrt(a), (a,))
        yield Case(f"copysign.{name}", np.copysign(b, a), (a, b))
        yield Case(f"testp.finite.{name}", np.isfinite(a), (a,))
        yield Case(f"testp.infinite.{name}", np.isinf(a), (a,))


def float_arithmetic():
    (a, b), (low, high), x = samples("f4", 2), samples("f2", 2), ordinary("f4")
    wide, positive = x.astype("f8"), abs(x)
    functions = {"ex2": np.exp2, "sin": np.sin, "cos": np.cos, "tanh": np.tanh}
    check(
        [
            *(each for item in TYPES.items() for each in arithmetic_cases(*item)),
            *(Case(f"{name}.approx.f32", function(wide).astype("f4"), (x,)) for name, function in functions.items()),
            Case("lg2.approx.f32", np.log2(abs(wide)).astype("f4"), (positive,)),
            Case("rsqrt.approx.f32", (abs(wide) ** -0.5).astype("f4"), (positive,)),
            Case("div.approx.f32 d, a, 0f7F000000;", x * 0, (x,)),
            Case("mul.ftz.f32", flushed(flushed(a) * flushed(b)), (a, b)),
            Case("add.sat.f32", np.where(a + b > 0, np.minimum(a + b, 1), 0).astype("f4"), (a, b)),
            Case("max.NaN.f32", np.maximum(a, b)[a != b], (a[a != b], b[a != b])),
            Case("mul.f32 d, a, -1.5e-1;", x * np.float32(-0.15), (x,)),
            Case("set.lt.u32.f32", -(a < b).astype("i4"), (a, b)),
            Case("mul.f32x2", (x * x[::-1]).view("u8"), (x.view("u8"), x[::-1].copy().view("u8"))),
            Case("add.f16x2", (low + high)[100:].view("u4"), (low[100:].view("u4"), high[100:].view("u4"))),
            Case("add.rn.f32.f16", low + b, (low, b)),
        ]
    )


def each_direction_of_rounding():
    functions = {"add": operator.add, "mul": operator.mul, "div": operator.truediv, "fma": fused}
    cases = []
    for (mnemonic, function), rounding, name in itertools.product(functions.items(), TO_INTEGER, TYPES):
        if name != "f16" or (mnemonic, rounding) == ("fma", "rn"):
            sources = [ordinary(TYPES[name]) for _ in range(3 if function is fused else 2)]
            cases.append(
                Case(f"{mnemonic}.{rounding}.{name}", exactly(function, rounding, TYPES[name], *sources), sources)
            )
    # The product is a tie, which an addend far below a double's last bit decides.
    ties = [np.array(column, "f4") for column in ([1 + 2**-12] * 2, [1 + 2**-12] * 2, [2**-100, -(2**-100)])]
    check([*cases, Case("fma.rn.f32", exactly(fused, "rn", "f4", *ties), ties)])


def to_integers(values, rounding, dtype):
    limits = np.iinfo(dtype)
    wholes = [value if math.isinf(value) else TO_INTEGER[rounding](value) for value in values.tolist()]
    return np.array([min(max(whole, limits.min), limits.max) for whole in wholes], dtype)


def conversion_cases(name, dtype, rounding):
    (values,), halves = samples(dtype, 1), np.arange(-8, 8, 0.5, dtype)
    values, whole = np.concatenate([values, halves]), {"rn": np.rint, "rz": np.trunc, "rm": np.floor, "rp": np.ceil}
    yield Case(f"cvt.{rounding}i.{name}.{name}", whole[rounding](values), (values,))
    numbers = values[~np.isnan(values)]
    for integer, integer_type in INTEGERS.items():
        yield Case(f"cvt.{rounding}i.{integer}.{name}", to_integers(numbers, rounding, integer_type), (numbers,))
        if name != "f16" or integer == "s16":
            (wholes,) = integer_samples(integer_type, 1)
            if integer_type.itemsize == 8:  # just past a tie of f32, by less than a double can hold
                wholes = np.append(wholes, integer_type.type(2**60 + 2**36 + 1))
            yield Case(f"cvt.{rounding}.{name}.{integer}", exactly(Fraction, rounding, dtype, wholes), (wholes,))
    for other, other_type in TYPES.items():
        if other_type.itemsize < dtype.itemsize:
            fine = np.concatenate([ordinary(dtype), ordinary(dtype) * np.finfo(other_type).tiny])
            yield Case(f"cvt.{rounding}.{other}.{name}", exactly(Fraction, rounding, other_type, fine), (fine,))


def conversions():
    every_half, (singles,) = np.arange(2**16, dtype="u2").view("f2"), samples("f4", 1)
    nan, huge = np.array([np.nan], "f4"), np.array([1e9, -1e9, np.inf], "f4")
    check(
        [
            *(each for item in TYPES.items() for rounding in TO_INTEGER for each in conversion_cases(*item, rounding)),
            Case("cvt.f32.f16", every_half.astype("f4"), (every_half,)),
            Case("cvt.f64.f32", singles.astype("f8"), (singles,)),
            Case("cvt.rn.f16.f32", singles.astype("f2"), (singles,)),
            Case("cvt.rz.f16.f32", np.array([65504, -65504, np.inf], "f2"), (huge,)),
            Case("cvt.rp.f16.f32", np.array([np.inf, -65504, np.inf], "f2"), (huge,)),
            Case("cvt.rn.satfinite.f16.f32", np.array([65504, -65504, 65504], "f2"), (huge,)),
            Case("cvt.rzi.s32.f32", np.array([0], "i4"), (nan,)),
            Case("cvt.rzi.s64.f32", np.array([-(2**63)], "i8"), (nan,)),
        ]
    )


def magnitudes(exponent_bits, fraction_bits, count):
    """The value of each of a small format's first codes, by the format's definition."""
    exponent, fraction = np.divmod(np.arange(count), 2**fraction_bits)
    return ((exponent > 0) + fraction / 2**fraction_bits) * 2.0 ** (
        np.maximum(exponent, 1) - 2 ** (exponent_bits - 1) + 1
    )


def eight_bit_cases(name, table):
    """Every value and every tie, with its neighbours. Of two sources, the first becomes the upper byte."""
    ties = ((table[1:] + table[:-1]) / 2).astype("f4")
    values = np.concatenate([table, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [1e6]]).astype("f4")
    distances = abs(values[:, None] - table)
    codes = np.lexsort((np.broadcast_to(np.arange(len(table)) % 2, distances.shape), distances))[:, 0].astype("u2")
    yield Case(f"cvt.rn.satfinite.{name}x2.f32", (codes + 128) << 8 | codes[::-1], (-values, values[::-1]))
    every = np.arange(len(table), dtype="u2")
    yield Case(
        f"cvt.rn.f16x2.{name}x2",
        np.stack([table, -table], 1).astype("f2").view("u4")[:, 0],
        (every + (every + 128 << 8),),
    )


def formats_that_numpy_lacks():
    def brain_bits(values):
        return (np.array(values, "f4").view("u4") >> 16).astype("u2")

    def brain(function, *sources):
        columns = [map(Fraction, source.tolist()) for source in sources]
        return brain_bits([rounded(each, "rn", 7, -126) for each in map(function, *columns)])

    x, y = ordinary("f4"), ordinary("f4")
    a, b, c = ((ordinary("f4").view("u4") & 0xFFFF0000).view("f4") for _ in range(3))
    check(
        [
            *eight_bit_cases("e4m3", magnitudes(4, 3, 127)),
            *eight_bit_cases("e5m2", magnitudes(5, 2, 124)),
            Case("cvt.f32.bf16", a, (brain_bits(a),)),
            Case("cvt.rz.bf16.f32", brain_bits(x), (x,)),
            Case("cvt.rn.bf16x2.f32", brain(Fraction, x).astype("u4") << 16 | brain(Fraction, y), (x, y)),
            Case("fma.rn.bf16", brain(fused, a, b, c), tuple(map(brain_bits, (a, b, c)))),
            Case("cvt.rna.tf32.f32", x.view("u4") + 0x1000 & 0xFFFFE000, (x,)),
        ]
    )
