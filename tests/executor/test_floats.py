"""Float ops, libdevice and known PTX, against NumPy and the math module in double precision."""

import itertools
import math
import statistics
import struct
from fractions import Fraction

import numpy as np
import pytest
import torch

from .support import evaluate, every_triton, is_at_least

pytestmark = every_triton
SPECIAL = [0.0, -0.0, 1.0, -2.5, 0.1, 1000.0, math.inf, -math.inf, math.nan]


def assert_same(result, expected, text="", **tolerance):
    expected = torch.as_tensor(expected, dtype=torch.float64).to(result.dtype)
    tolerance = tolerance or {"atol": 0, "rtol": 0}
    torch.testing.assert_close(result, expected, equal_nan=True, msg=lambda why: f"{text}: {why}", **tolerance)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_arithmetic_rounds_once_and_treats_nan_as_a_gpu_does(dtype):
    values = SPECIAL + torch.randn(25).tolist()
    a, b = torch.tensor(list(itertools.product(values, repeat=2)), dtype=dtype).T.contiguous()
    expected = {
        "a + b": np.add,
        "a - b": np.subtract,
        "a * b": np.multiply,
        "a / b": np.divide,
        "-tl.abs(a)": lambda a, b: -abs(a),
        "tl.maximum(a, b)": np.fmax,
        "tl.minimum(a, b)": np.fmin,
        "tl.maximum(a, b, tl.PropagateNan.ALL)": np.maximum,
        "tl.clamp(a, -1.0, 0.5)": lambda a, b: np.fmin(np.fmax(a, -1), 0.5),
        "tl.clamp(a, -1.0, 0.5, tl.PropagateNan.ALL)": lambda a, b: np.clip(a, -1, 0.5),
        "(a < b).to(tl.float32)": np.less,
        "(a >= b).to(tl.float32)": np.greater_equal,
        "(a == b).to(tl.float32)": np.equal,
        "(a != b).to(tl.float32)": np.not_equal,
    }
    for text, result in evaluate(expected, dtype, a, b).items():
        with np.errstate(all="ignore"):
            assert_same(result, expected[text](a.double().numpy(), b.double().numpy()), text)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_fma_keeps_the_product_exact(dtype):
    a, b = torch.randn(2, 32, dtype=dtype)
    (error,) = evaluate(["tl.fma(a, b, c)"], dtype, a, b, -(a * b)).values()
    rows = zip(a.tolist(), b.tolist(), (a * b).tolist(), strict=True)
    assert_same(error, [float(Fraction(x) * Fraction(y) - Fraction(rounded)) for x, y, rounded in rows])
    assert error.any()


@pytest.mark.parametrize(("name", "dtype"), [("float8e4nv", torch.float8_e4m3fn), ("float8e5", torch.float8_e5m2)])
def test_fp8_rounds_to_nearest_and_saturates(name, dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)
    assert_same(evaluate(["a.to(tl.float32)"], torch.float32, codes)["a.to(tl.float32)"], codes.float())
    finite = codes.float()[codes.float().isfinite()].double()
    x = torch.cat([torch.randn(200) * 10 ** torch.linspace(-4, 6, 200), torch.tensor([math.inf, -math.inf])])
    nearest = finite[(x.double().clamp(-1e9, 1e9)[:, None] - finite).abs().argmin(1)]
    assert_same(evaluate([f"a.to(tl.{name})"], dtype, x)[f"a.to(tl.{name})"].float(), nearest)
    if is_at_least("3.2"):
        selection = "tl.where(at < 1, a, tl.full(a.shape, 1.5, tl.float32).to(a.dtype))"
        assert evaluate([selection], dtype, codes[:2])[selection].float().tolist() == [0, 1.5]


def test_rounding_towards_zero():
    x = torch.cat([torch.randn(100) * 100, torch.tensor([1e38, -3.4e38, math.inf])])
    (result,) = evaluate(["a.to(tl.bfloat16, fp_downcast_rounding='rtz')"], torch.bfloat16, x).values()
    assert torch.equal(result.float(), (x.view(torch.int32) & ~0xFFFF).view(torch.float32))


NORMAL = statistics.NormalDist()
ALIKE = "acos asin asinh atan atanh ceil cos cosh erf erfc exp expm1 floor lgamma log log10 log1p log2 sin sinh sqrt"
ON_UNIT_INTERVAL = {
    **{f"libdevice.{name}(a)": getattr(math, name) for name in [*ALIKE.split(), "tan", "tanh"]},
    **{f"tl.{name}(a)": getattr(math, name) for name in ("ceil", "cos", "erf", "exp", "floor", "log", "log2", "sqrt")},
    "tl.exp2(a) + tl.rsqrt(a) + tl.sin(a)": lambda x: 2**x + x**-0.5 + math.sin(x),
    "tl.sigmoid(a)": lambda x: 1 / (1 + math.exp(-x)),
    "(a * 9) % 1.5": lambda x: x * 9 % 1.5,
    "libdevice.acosh(a + 1)": lambda x: math.acosh(x + 1),
    "libdevice.cbrt(-a) + libdevice.rcbrt(a)": lambda x: x ** (-1 / 3) - x ** (1 / 3),
    "libdevice.exp10(a)": lambda x: 10**x,
    "libdevice.sinpi(a * 4)": lambda x: math.sin(4 * x * math.pi),
    "libdevice.cospi(a * -4)": lambda x: math.cos(4 * x * math.pi),
    "libdevice.tgamma(a * 4 - 3)": lambda x: math.gamma(4 * x - 3),
    "libdevice.erfcx(a)": lambda x: math.exp(x * x) * math.erfc(x),
    "libdevice.erf(libdevice.erfinv(a)) + libdevice.erfc(libdevice.erfcinv(a))": lambda x: 2 * x,
    "libdevice.normcdf(a)": NORMAL.cdf,
    "libdevice.normcdfinv(a)": NORMAL.inv_cdf,
    "libdevice.cyl_bessel_i0(a)": np.i0,
    "libdevice.pow(a, a) + libdevice.pow(a, tl.full(a.shape, 3, tl.int32))": lambda x: x**x + x**3,
    "libdevice.atan2(a, a - 1)": lambda x: math.atan2(x, x - 1),
    "libdevice.rnorm3d(a, a, a + 1)": lambda x: 1 / math.hypot(x, x, x + 1),
    "libdevice.remainder(a * 8, a * 0 + 1.5)": lambda x: math.remainder(8 * x, 1.5),
    "libdevice.fdim(a, 1 - a)": lambda x: max(2 * x - 1, 0),
    "libdevice.ldexp(a, tl.full(a.shape, 5, tl.int32))": lambda x: x * 32,
    "libdevice.ilogb(a) + libdevice.logb(a)": lambda x: 2 * (math.frexp(x)[1] - 1),
    "libdevice.div_rn(libdevice.rcp_rn(a), libdevice.add_rn(a, a))": lambda x: 0.5 / x**2,
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 3e-6), (torch.float64, 1e-12)], ids=str)
def test_functions(dtype, tolerance):
    x = torch.arange(1, 128, 2, dtype=dtype) / 128
    for text, result in evaluate(ON_UNIT_INTERVAL, dtype, x).items():
        expected = [float(ON_UNIT_INTERVAL[text](number)) for number in x.tolist()]
        assert_same(result, expected, text, atol=tolerance, rtol=tolerance)


def test_libdevice_rounding_and_classification():
    expected = {
        "libdevice.round(a)": [-3, -1, 1, 2, 3, 0, math.inf, math.nan],
        "libdevice.rint(a)": [-2, 0, 0, 2, 2, 0, math.inf, math.nan],
        "libdevice.llround(a)": [-3, -1, 1, 2, 3, 0, 2**63, 0],
        "libdevice.float2int_rd(a)": [-3, -1, 0, 1, 2, 0, 2**31 - 1, 0],
        "libdevice.float2uint_ru(a).to(tl.uint32)": [0, 0, 1, 2, 3, 1, 2**32 - 1, 0],
        "libdevice.saturatef(a)": [0, 0, 0.5, 1, 1, 0.5 - 2**-25, 1, 0],
        "libdevice.isnan(a) * 2 + libdevice.isinf(a) * 4 + libdevice.finitef(a) * 8": [8, 8, 8, 8, 8, 8, 4, 2],
        "libdevice.float_as_int(a) >> 31": [-1, -1, 0, 0, 0, 0, 0, 0],
    }
    x = torch.tensor([-2.5, -0.5, 0.5, 1.5, 2.5, 0.5 - 2**-25, math.inf, math.nan])
    for text, result in evaluate(expected, torch.float64, x).items():
        assert_same(result, expected[text], text)


@pytest.mark.parametrize(("dtype", "bits"), [(torch.int32, 32), (torch.int64, 64)], ids=str)
def test_libdevice_on_integers(dtype, bits):
    expected = {
        "libdevice.popc(a)": lambda n: (n % 2**bits).bit_count(),
        "libdevice.clz(a)": lambda n: bits - (n % 2**bits).bit_length(),
        "libdevice.ffs(a)": lambda n: (n & -n).bit_length(),
        "libdevice.brev(a)": lambda n: int(f"{n % 2**bits:0{bits}b}"[::-1], 2),
        "libdevice.mulhi(a, ~a)": lambda n: n * ~n >> bits,
    }
    if bits == 32:
        expected["libdevice.byte_perm(a, a, a * 0 + 0x4167)"] = lambda n: struct.unpack(">I", struct.pack("<i", n))[0]
        expected["libdevice.rhadd(a, a)"] = lambda n: n
    numbers = [0, 1, -1, 96, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1, -123456789, 0x01020304]
    for text, result in evaluate(expected, dtype, torch.tensor(numbers, dtype=dtype)).items():
        assert [n % 2**bits for n in result.tolist()] == [expected[text](n) % 2**bits for n in numbers], text


def test_single_ptx_instructions():
    def ptx(instruction, operands):
        constraints = "=r" + ",r" * len(operands.split(","))
        return f"tl.inline_asm_elementwise('{instruction}', '{constraints}', [{operands}], tl.float32, True, 1)"

    x = torch.tensor([-140.0, -1.5, 0.25, 1 + 2**-11])
    expected = {
        ptx("tanh.approx.f32 $0, $1;", "a"): x.tanh(),
        ptx("ex2.approx.ftz.f32 $0, $1;", "a"): x.exp2() * (x > -126),
        ptx("sub.rn.f32 $0, $1, $2;", "a, a * 2"): -x,
        ptx("cvt.rna.tf32.f32 $0, $1;", "a"): [-140, -1.5, 0.25, 1 + 2**-10],
    }
    for text, result in evaluate(expected, torch.float32, x).items():
        assert_same(result, expected[text], text, atol=0, rtol=1e-6)
