"""Integer ops against Python's unbounded integers, on each type's edge cases and on random values."""

import itertools
import math
import random

import pytest
import torch

from .support import evaluate, every_triton, since

pytestmark = every_triton
TYPES = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]


def samples(dtype):
    limits, numbers = torch.iinfo(dtype), random.Random(0)
    edges = [limits.min, limits.min + 1, limits.max, limits.max // 2 + 1, 0, 1, 2, 7, -1 if limits.min else 100]
    return edges + [numbers.randint(limits.min, limits.max) >> numbers.randrange(limits.bits) for _ in range(14)]


def wrapped(number, dtype):
    limits = torch.iinfo(dtype)
    return (number - limits.min) % 2**limits.bits + limits.min


def c_quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_binary_ops(dtype):
    bits = torch.iinfo(dtype).bits
    expected = {
        "a + b": lambda a, b: a + b,
        "a - b": lambda a, b: a - b,
        "a * b": lambda a, b: a * b,
        "tl.where(b != 0, a // b, 0)": lambda a, b: b and c_quotient(a, b),
        "tl.where(b != 0, a % b, 0)": lambda a, b: b and a - c_quotient(a, b) * b,
        "(a & b) ^ ~(a | 5)": lambda a, b: (a & b) ^ ~(a | 5),
        f"a << (b & {bits - 1}).to(a.dtype)": lambda a, b: a << b % bits,
        f"a >> (b & {bits - 1}).to(a.dtype)": lambda a, b: a >> b % bits,
        "a < b": lambda a, b: a < b,
        "a <= b": lambda a, b: a <= b,
        "a > b": lambda a, b: a > b,
        "a >= b": lambda a, b: a >= b,
        "a == b": lambda a, b: a == b,
        "tl.maximum(a, b)": max,
        "tl.minimum(a, b)": min,
        "tl.abs(a)": lambda a, b: abs(a),
    }
    if dtype in (torch.uint32, torch.uint64):
        expected["tl.umulhi(a, b)"] = lambda a, b: a * b >> bits
    pairs = list(itertools.product(samples(dtype), repeat=2))
    results = evaluate(expected, dtype, *(torch.tensor(column, dtype=dtype) for column in zip(*pairs, strict=True)))
    for text, function in expected.items():
        assert results[text].tolist() == [wrapped(function(*pair), dtype) for pair in pairs], text


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_casts_from_integers(dtype):
    numbers = samples(dtype)
    tensor, casts = torch.tensor(numbers, dtype=dtype), {f"a.to(tl.{str(other)[6:]})": other for other in TYPES}
    for text, result in evaluate(casts, torch.int64, tensor).items():
        assert result.tolist() == [wrapped(wrapped(n, casts[text]), torch.int64) for n in numbers], text
    assert evaluate(["a"], torch.float64, tensor)["a"].tolist() == [float(number) for number in numbers]


def test_casts_from_floats_truncate_and_saturate():
    numbers = [0.9, -0.9, 2.5, -7.5, 3e9, -3e9, 1.5 * 2**63, 1e30, -1e30, math.inf, -math.inf, math.nan]
    for dtype in (torch.int32, torch.uint32, torch.int64, torch.uint64):
        limits = torch.iinfo(dtype)
        expected = [0 if math.isnan(x) else int(max(min(x, limits.max), limits.min)) for x in numbers]
        assert evaluate(["a"], dtype, torch.tensor(numbers, dtype=torch.float64))["a"].tolist() == expected


@since("3.2")  # before that, a loaded bool has eight bits
def test_one_bit_integers_wrap():
    a, b = torch.tensor([False, False, True, True]), torch.tensor([False, True, False, True])
    expected = {"a + b": a ^ b, "a * b": a & b, "a > b": a & ~b, "a ^ ~b": a == b, "tl.where(a, b, a)": a & b}
    for text, result in evaluate(expected, torch.bool, a, b).items():
        assert torch.equal(result, expected[text]), text


def test_offsets_wrap_like_any_other_integer():
    expected = {
        "at + 2147483644": lambda at: wrapped(at + 2147483644, torch.int32),
        "at * 1073741824 < 5": lambda at: wrapped(at << 30, torch.int32) < 5,
        "(at - 3).to(tl.uint32) < 2": lambda at: 3 <= at < 5,
        "(at - 3).to(tl.uint32)": lambda at: (at - 3) % 2**32,
        "(at * 50).to(tl.int8)": lambda at: wrapped(at * 50, torch.int8),
        "(at - 5) // 8 + (at - 5) % 8": lambda at: at - 5,
        "(at << 3) - at": lambda at: 7 * at,
    }
    for text, result in evaluate(expected, torch.int64, torch.zeros(8)).items():
        assert result.tolist() == [expected[text](at) for at in range(8)], text


def philox(seed, counter):
    """Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"."""
    key, state = [seed % 2**32, seed >> 32], [counter, 0, 0, 0]
    for _ in range(10):
        (high0, low0), (high1, low1) = divmod(0xD2511F53 * state[0], 2**32), divmod(0xCD9E8D57 * state[2], 2**32)
        state = [high1 ^ state[1] ^ key[0], low1, high0 ^ state[3] ^ key[1], low0]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return state[0]


def test_random_numbers_are_bit_for_bit():
    assert philox(0, 0) == 0x6627E8D5  # the published answer
    seed, counters = 0x1234_5678_9ABC, torch.arange(0, 6400, 100, dtype=torch.int32)
    bits = torch.tensor([wrapped(philox(seed, int(counter)), torch.int32) for counter in counters], dtype=torch.int32)
    (integers,) = evaluate([f"tl.randint({seed}, a)"], torch.int32, counters).values()
    (uniform,) = evaluate([f"tl.rand({seed}, a)"], torch.float32, counters).values()
    assert torch.equal(integers, bits)
    assert torch.equal(uniform, torch.where(bits < 0, ~bits, bits).float() * torch.tensor(4.6566127342e-10))
