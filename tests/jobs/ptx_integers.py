"""The interpreter's integer and warp instructions, against the PTX manual's definitions in Python's own integers."""

import itertools
import operator

import numpy as np

from tests.jobs.ptx_support import Case, check

TYPES = {f"{kind}{bits}": np.dtype(f"{kind.replace('s', 'i')}{bits // 8}") for kind in "su" for bits in (16, 32, 64)}
BYTE_TYPES = {"s8": np.dtype("i1"), "u8": np.dtype("u1")}
U32, LANES = TYPES["u32"], np.arange(32, dtype="u4")
random = np.random.default_rng(0)


def wrapped(values, dtype):
    return np.array([value % 2**64 for value in values], "u8").astype(dtype)


def samples(dtype, count):
    """Every combination of the edges, and then random values."""
    limits = np.iinfo(dtype)
    edges = list(itertools.product([0, 1, 7, -1, limits.min, limits.max], repeat=count))
    rest = random.integers(limits.min, limits.max, (100, count), dtype, endpoint=True).tolist()
    return [wrapped(column, dtype) for column in zip(*edges, *rest, strict=True)]


def case(text, function, dtype, *sources):
    values = list(map(function, *(source.tolist() for source in sources)))
    return Case(text, np.array(values) if dtype is bool else wrapped(values, dtype), sources)


def counts(like, most):
    return random.integers(0, most, len(like), U32, endpoint=True)


def truncated_quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def arithmetic_cases(name, dtype):
    (a, b, c), bits = samples(dtype, 3), 8 * dtype.itemsize
    for mnemonic, function in {"add": operator.add, "sub": operator.sub, "mul.lo": operator.mul}.items():
        yield case(f"{mnemonic}.{name}", function, dtype, a, b)
    yield case(f"min.{name}", min, dtype, a, b)
    yield case(f"max.{name}", max, dtype, a, b)
    yield case(f"mul.hi.{name}", lambda a, b: a * b >> bits, dtype, a, b)
    yield case(f"mad.lo.{name}", lambda a, b, c: a * b + c, dtype, a, b, c)
    yield case(f"mad.hi.{name}", lambda a, b, c: (a * b >> bits) + c, dtype, a, b, c)
    yield case(f"div.{name}", truncated_quotient, dtype, a[b != 0], b[b != 0])
    yield case(f"rem.{name}", lambda a, b: a - truncated_quotient(a, b) * b, dtype, a[b != 0], b[b != 0])
    yield case(f"shr.{name}", operator.rshift, dtype, a, counts(a, 70))
    for comparison in ("eq", "ne", "lt", "le", "gt", "ge"):
        yield case(f"setp.{comparison}.{name}", getattr(operator, comparison), bool, a, b)
    if bits < 64:
        wide = TYPES[f"{name[0]}{2 * bits}"]
        yield case(f"mul.wide.{name}", operator.mul, wide, a, b)
        yield case(f"mad.wide.{name}", lambda a, b, c: a * b + c, wide, a, b, samples(wide, 3)[2])
    if name[0] == "s":
        yield case(f"neg.{name}", operator.neg, dtype, a)
        yield case(f"abs.{name}", abs, dtype, a)


def conversion_cases(to, source):
    types = TYPES | BYTE_TYPES
    (values,), limits, own = samples(types[source], 1), np.iinfo(types[to]), np.iinfo(types[source])
    yield case(f"cvt.{to}.{source}", int, types[to], values)
    if own.min < limits.min or own.max > limits.max:
        yield case(f"cvt.sat.{to}.{source}", lambda a: min(max(a, limits.min), limits.max), types[to], values)


def integer_arithmetic():
    names = TYPES | BYTE_TYPES
    a, b = samples(TYPES["s32"], 2)
    pairs = [half.view("u4") for half in samples(TYPES["s16"], 2)]
    check(
        [
            *(each for item in TYPES.items() for each in arithmetic_cases(*item)),
            *(each for pair in itertools.permutations(names, 2) for each in conversion_cases(*pair)),
            case("add.sat.s32", lambda a, b: min(max(a + b, -(2**31)), 2**31 - 1), a.dtype, a, b),
            case("min.relu.s32", lambda a, b: max(min(a, b), 0), a.dtype, a, b),
            Case("add.s16x2", np.add(*(pair.view("i2") for pair in pairs)).view("u4"), pairs),
            Case("min.s16x2", np.minimum(*(pair.view("i2") for pair in pairs)).view("u4"), pairs),
            Case("max.u16x2", np.maximum(*(pair.view("u2") for pair in pairs)).view("u4"), pairs),
        ]
    )


def carries_make_wide_arithmetic():
    a, b = samples(TYPES["u64"], 2)
    halves = ".reg .b32 x<2>, y<2>, z<2>; mov.b64 {x0, x1}, a; mov.b64 {y0, y1}, b; %s mov.b64 d, {z0, z1};"
    multiply_add = "mad.lo.cc.u32 z0, x0, x1, y0; madc.hi.u32 z1, x0, x1, y1;"
    check(
        [
            case(halves % "add.cc.u32 z0, x0, y0; addc.u32 z1, x1, y1;", operator.add, a.dtype, a, b),
            case(halves % "sub.cc.u32 z0, x0, y0; subc.u32 z1, x1, y1;", operator.sub, a.dtype, a, b),
            case(halves % multiply_add, lambda a, b: a % 2**32 * (a >> 32) + b, a.dtype, a, b),
            case("add.cc.u64 d, a, b; addc.u64 d, 0, 0;", lambda a, b: a + b >> 64, a.dtype, a, b),
        ]
    )


def extracted(value, start, length, bits, is_signed):
    sign = value >> min(start + length - 1, bits - 1) & 1 if is_signed and length else 0
    return sum((value >> start + i & 1 if i < length and start + i < bits else sign) << i for i in range(bits))


def inserted(field, value, start, length):
    mask = 2**length - 1 << start
    return value & ~mask | field << start & mask


def permuted(low, high, selectors):
    source, nibbles = (high << 32 | low).to_bytes(8, "little"), [selectors >> 4 * i & 15 for i in range(4)]
    return int.from_bytes(bytes(source[n] if n < 8 else 255 * (source[n - 8] >> 7) for n in nibbles), "little")


def bit_cases(bits):
    dtype, signed = TYPES[f"u{bits}"], TYPES[f"s{bits}"]
    a, b = samples(dtype, 2)
    start, length = counts(a, bits + 3), counts(a, bits + 3)
    for mnemonic, function in {"and": operator.and_, "or": operator.or_, "xor": operator.xor}.items():
        yield case(f"{mnemonic}.b{bits}", function, dtype, a, b)
    yield case(f"not.b{bits}", operator.invert, dtype, a)
    yield case(f"shl.b{bits}", operator.lshift, dtype, a, start)
    yield case(f"bfe.u{bits}", lambda *field: extracted(*field, bits, False), dtype, a, start, length)
    yield case(f"bfe.s{bits}", lambda *field: extracted(*field, bits, True), dtype, a, start, length)
    yield case(f"bfi.b{bits}", inserted, dtype, a, b, start, length)
    yield case(f"popc.b{bits}", int.bit_count, U32, a)
    yield case(f"clz.b{bits}", lambda a: bits - a.bit_length(), U32, a)
    yield case(f"bfind.s{bits}", lambda a: max(a, ~a).bit_length() - 1, U32, a.view(signed))
    yield case(f"brev.b{bits}", lambda a: int(f"{a:0{bits}b}"[::-1], 2), dtype, a)
    yield case(f"selp.b{bits}", lambda a, b, c: a if c else b, dtype, a, b, start % 2 == 0)


def operations_on_bits():
    a, b, c = samples(U32, 3)
    count, p, q = counts(a, 40), a % 2 == 0, b % 2 == 0
    dots = (a.view("i1").astype(int) * b.view("u1")).reshape(-1, 4).sum(1)
    check(
        [
            *bit_cases(32),
            *bit_cases(64),
            case("prmt.b32", permuted, U32, a, b, c),
            case("shf.l.wrap.b32", lambda a, b, n: (b << 32 | a) << n % 32 >> 32, U32, a, b, count),
            case("shf.r.clamp.b32", lambda a, b, n: (b << 32 | a) >> min(n, 32), U32, a, b, count),
            case("lop3.b32 d, a, b, c, 0x1A;", lambda a, b, c: (a & b | c) ^ a, U32, a, b, c),
            Case("dp4a.s32.u32", (dots + c).astype(U32), (a, b, c)),
            Case("xor.pred", p ^ q, (p, q)),
            Case("not.pred", ~p, (p,)),
            Case("setp.lo.and.u32 d, a, b, !c;", (a < b) & ~p, (a, b, p)),
            Case(".reg .pred p; setp.hs.or.u32 p|d, a, b, c;", (a < b) | p, (a, b, p)),
            Case("mov.b32 d, b; @!a mov.b32 d, -2;", np.where(p, b, 2**32 - 2).astype(U32), (p, b)),
        ]
    )


def exchanges_within_a_warp():
    values, votes = random.integers(0, 2**32, 32, U32), random.random(32) < 0.5
    eighth, own_half = LANES % 8, np.where(LANES < 16, 0xFFFF, 0xFFFF0000).astype(U32)
    sources = {  # 0x18.. divides the warp into groups of eight lanes
        "bfly.b32 d, a, 5, 31": LANES ^ 5,
        "idx.b32 d, a, 9, 31": LANES * 0 + 9,
        "idx.b32 d, a, 3, 0x181F": LANES - eighth + 3,
        "up.b32 d, a, 3, 0": np.where(LANES >= 3, LANES - 3, LANES),
        "up.b32 d, a, 3, 0x1800": np.where(eighth >= 3, LANES - 3, LANES),
        "down.b32 d, a, 3, 0x181F": np.where(eighth < 5, LANES + 3, LANES),
    }
    check(
        [
            *(Case(f"shfl.sync.{text}, -1;", values[lanes], (values,)) for text, lanes in sources.items()),
            Case("shfl.sync.down.b32 a|d, a, 3, 31, -1;", LANES < 29, (values,)),
            Case("vote.sync.ballot.b32", np.packbits(votes, bitorder="little").view(U32) & own_half, (votes, own_half)),
            Case("vote.sync.all.pred", LANES < 16, (LANES < 20, own_half)),
            Case("vote.sync.any.pred d, !a, b;", LANES >= 16, (LANES < 20, own_half)),
            Case("redux.sync.add.u32", values.reshape(2, 16).sum(1, U32).repeat(16), (values, own_half)),
            Case("redux.sync.min.s32 d, a, -1;", values.view("i4").min().repeat(32), (values,)),
        ]
    )
