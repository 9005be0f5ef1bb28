"""Ops on whole blocks: shapes, reductions, scans, sorting and softmax."""

import math

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close

from gpuguard import eager

from .support import RecordedOps, define, every_triton, needs

pytestmark = every_triton


@triton.jit
def keep_first(a, b):
    return a


@triton.jit
def add_logarithms(a, b):
    if a > b:
        larger, smaller = a, b
    else:
        larger, smaller = b, a
    return larger + tl.log(1 + tl.exp(smaller - larger))


@triton.jit
def leaky(x):
    if x > 0:
        return x
    return x * 0.25


def on_tiles(expression, x, dtype=None, shape=(4, 8), padding="0"):
    """Each program loads x[program], padded to 4 by 8, as `x`. The expression's shape is `shape`."""
    source = f"""
    def kernel(source, target):
        row, column, size = tl.arange(0, 4)[:, None], tl.arange(0, 8)[None, :], {x[0].numel()}
        inside = (row < {x.shape[1]}) & (column < {x.shape[2]})
        x = tl.load(source + tl.program_id(0) * size + row * {x.shape[2]} + column, inside, {padding})
        at = tl.reshape(tl.arange(0, {math.prod(shape)}), {shape})
        tl.store(target + tl.program_id(0) * {math.prod(shape)} + at, {expression})
    """
    result = torch.empty(len(x), *shape, dtype=dtype or x.dtype)
    kernel = define(source, keep_first=keep_first, add_logarithms=add_logarithms, leaky=leaky)
    eager(triton.jit(kernel))[(len(x),)](x, result)
    return result


CASES = {
    "tl.trans(x)": lambda x: x.mT,
    "tl.permute(tl.reshape(x, (2, 4, 4)), (2, 0, 1))": lambda x: x.view(-1, 2, 4, 4).permute(0, 3, 1, 2),
    "tl.join(x, -x)": lambda x: torch.stack([x, -x], -1),
    "tl.interleave(x, x * 0)": lambda x: torch.stack([x, x * 0], -1).flatten(-2),
    "tl.sum(x, 0)": lambda x: x.sum(1),
    "tl.min(x, 1, keep_dims=True)": lambda x: x.amin(2, keepdim=True),
    "x - tl.max(x)": lambda x: x - x.amax((1, 2), keepdim=True),
    "tl.argmax(tl.floor(x), 1).to(tl.float32)": lambda x: x.floor().argmax(2).float(),
    "tl.argmin(x, 0).to(tl.float32)": lambda x: x.argmin(1).float(),
    "tl.reduce(x, 1, keep_first)": lambda x: x[..., 0],
    "tl.reduce(x, 0, add_logarithms)": lambda x: x.logsumexp(1),
    "tl.cumsum(x, 1, reverse=True)": lambda x: x.flip(2).cumsum(2).flip(2),
    "tl.cumprod(x, 0)": lambda x: x.cumprod(1),
    "tl.associative_scan(x, 1, add_logarithms)": lambda x: x.logcumsumexp(2),
    "tl.associative_scan(x, 0, keep_first, reverse=True)": lambda x: x[:, -1:].expand_as(x),
    "tl.sort(x, descending=True)": lambda x: x.sort(descending=True).values,
    "tl.flip(x, 1)": lambda x: x.flip(2),
    "tl.sum((x > 0).to(tl.int8), 1).to(tl.float32)": lambda x: (x > 0).sum(2).float(),
}


@pytest.mark.parametrize("expression", CASES)
def test_block_op(expression):
    x = torch.randn(3, 4, 5)
    expected = CASES[expression](torch.nn.functional.pad(x, (0, 3)))
    assert_close(on_tiles(expression, x, shape=tuple(expected.shape[1:])), expected)


@pytest.mark.filterwarnings("ignore:tl.cat")
def test_split_and_cat():
    @triton.jit
    def kernel(x):
        at = tl.arange(0, 8)
        even, odd = tl.split(tl.reshape(tl.load(x + at), (4, 2)))
        tl.store(x + at, tl.cat(even, odd, can_reorder=True))

    x = torch.arange(8)
    eager(kernel)[(1,)](x)
    assert x.tolist() == [0, 2, 4, 6, 1, 3, 5, 7]


@needs("gather")
def test_gather():
    x = torch.randn(3, 4, 8)
    result = on_tiles("tl.gather(x, (x * x * 3).to(tl.int32) & 7, 1)", x)
    assert torch.equal(result, x.gather(2, (x * x * 3).long() & 7))


@needs("map_elementwise")
def test_map_elementwise():
    x = torch.randn(3, 4, 8)
    assert torch.equal(on_tiles("tl.map_elementwise(leaky, x)", x), torch.nn.functional.leaky_relu(x, 0.25))


def test_histogram():
    x = torch.randint(16, (3, 4, 8), dtype=torch.int32)
    result = on_tiles("tl.histogram(tl.reshape(x, (32,)), 16)", x, shape=(16,))
    assert result.tolist() == [tile.flatten().bincount(minlength=16).tolist() for tile in x]


def test_maximum_ignores_nan_unless_there_is_nothing_else():
    x = torch.randn(2, 4, 8)
    x[0, 0, 3] = x[1, 2] = math.nan
    expected = x.nan_to_num(-math.inf).amax(2).nan_to_num(neginf=math.nan)
    assert_close(on_tiles("tl.max(x, 1)", x, shape=(4,)), expected, equal_nan=True)


@pytest.mark.parametrize(("width", "padding"), [(8, 0), (5, -math.inf), (5, 0), (1, -math.inf)])
@pytest.mark.parametrize(("peak_axis", "sum_axis"), [(1, 1), (0, 0), (0, 1)])
def test_softmax_and_its_lookalikes(width, padding, peak_axis, sum_axis):
    x = torch.randn(3, 4, width)
    x[0, 0, 0], x[1, 1], x[2, 2, 0] = math.nan, -math.inf, math.inf
    padded = torch.nn.functional.pad(x, (0, 8 - width), value=padding)
    peak = padded.masked_fill(padded.isnan(), -math.inf).amax(peak_axis + 1, keepdim=True)
    expected = (padded - peak).exp() / (padded - peak).exp().sum(sum_axis + 1, keepdim=True)
    weights = f"tl.exp(x - tl.max(x, {peak_axis}, keep_dims=True))"
    with RecordedOps() as recorded:
        result = on_tiles(
            f"{weights} / tl.sum({weights}, {sum_axis}, keep_dims=True)", x, padding=f"float('{padding}')"
        )
    assert_close(result, expected, equal_nan=True)
    is_recognised = peak_axis == sum_axis and (width == 8 or (padding < 0 and sum_axis == 1))
    assert any("softmax" in name for name in recorded.computing) == is_recognised
