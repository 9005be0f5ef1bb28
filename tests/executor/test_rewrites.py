"""Each rewrite takes effect, and gives what the kernel gives without rewrites."""

import math

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close

from benchmarks import executor_kernels as kernels
from gpuguard import eager
from gpuguard._core.policy import settings
from gpuguard._executor.runtime import plans, tape

from .support import RecordedOps, evaluate


@pytest.fixture
def compare(monkeypatch):
    """Launch with and without rewrites. Return the ops of a launch that has its plan."""

    def launch(kernel, grid, *arguments):
        def run():
            copies = [x.clone() if torch.is_tensor(x) else x for x in arguments]
            with RecordedOps() as recorded:
                eager(kernel)[grid](*copies)
            return [x for x in copies if torch.is_tensor(x)], recorded

        first, (second, recorded) = run()[0], run()
        with monkeypatch.context() as patch:
            patch.setattr(settings, "rewrites", False)
            expected, _ = run()
        assert_close([first, second], [expected, expected], atol=1e-4, rtol=1e-4, equal_nan=True)
        return recorded

    return launch


@triton.jit
def persistent_scale(x, weight, sums, rows, width, STRIDED: tl.constexpr):
    program, at, total = tl.program_id(0), tl.arange(0, 32), tl.zeros((32,), tl.float32)
    share = tl.cdiv(rows, tl.num_programs(0))
    first, last, step = program * share, tl.minimum(rows, (program + 1) * share), 1
    if STRIDED:
        first, last, step = program, rows, tl.num_programs(0)
    for row in range(first, last, step):
        values = tl.load(x + row * width + at, at < width, 0)
        total += values * tl.sum(values, 0)
        tl.store(x + row * width + at, values * tl.load(weight + at, at < width), at < width)
    tl.store(sums + program * width + at, total, at < width)


@pytest.mark.parametrize(("programs", "is_strided"), [(1, False), (4, False), (4, True)])
def test_the_calls_of_a_persistent_kernel_do_not_follow_its_rounds(programs, is_strided, compare):
    counts = [
        len(
            compare(
                persistent_scale,
                (programs,),
                torch.randn(n, 20),
                torch.randn(20),
                torch.zeros(4, 20),
                n,
                20,
                is_strided,
            ).ops
        )
        for n in (23, 103)
    ]
    assert counts[0] == counts[1] < 100


def test_a_large_grid_is_traced_once_and_run_in_strips(compare, batch_elements):
    batch_elements(1024)
    recorded = compare(
        kernels.rms_norm, (250,), torch.randn(250, 20), torch.randn(20), torch.zeros(250, 20), 20, 1e-6, 32
    )
    assert max(args[0].numel() for name, args in recorded.ops if name == "sum") <= 1024
    assert recorded.computing.count("split") <= 3


def test_the_usual_kernels(compare, batch_elements):
    batch_elements(4096)
    logits, labels = torch.randn(40, 200), torch.randint(200, (40,)).masked_fill(torch.rand(40) < 0.2, -100)
    logits[3, 5], logits[4] = math.nan, -math.inf
    compare(kernels.cross_entropy, (40,), logits, labels, torch.zeros(40), 200, 128)
    assert "softmax" in str(compare(kernels.softmax, (40,), logits, torch.zeros(40, 200), 200, 256).computing)
    compare(kernels.causal_attention, (4, 3), *torch.randn(4, 3, 64, 16), 64, 0.25, 16, 16)
    compare(
        kernels.matmul, (6,), torch.randn(40, 100), torch.randn(100, 30), torch.zeros(40, 30), 40, 30, 100, 16, 16, 2
    )


def test_a_rotation_in_place_copies_nothing_however_often_it_runs():
    @triton.jit
    def rotate(x, cos, sin):
        at = x + tl.program_id(0) * 8 + tl.arange(0, 4)
        a, b = tl.load(at), tl.load(at + 4)
        tl.store(at, a * cos - b * sin)
        tl.store(at + 4, b * cos + a * sin)

    x = torch.randn(3, 2, 4)
    expected = torch.complex(x[:, 0], x[:, 1])
    for turn in range(20):  # a plan that keeps being used becomes a function
        with RecordedOps() as recorded:
            eager(rotate)[(3,)](x, math.cos(turn), math.sin(turn))
        expected *= complex(math.cos(turn), math.sin(turn))
    assert_close(torch.complex(x[:, 0], x[:, 1]), expected)
    assert "clone" not in recorded.computing


def test_long_rows_of_the_programs_that_go_on(compare, batch_elements):
    batch_elements(1 << 17)
    labels = torch.randint(9000, (40,)).index_fill(0, torch.tensor([1, 7, 8, 30]), -100)
    compare(kernels.cross_entropy, (40,), torch.randn(40, 9000), labels, torch.zeros(40), 9000, 16384)


def test_sigmoids(either_rewrites):
    x = torch.tensor([-math.inf, -200, -3, -0.0, 0.5, 90, math.inf, math.nan])
    sigmoid = 1 / (1 + (-x.double()).exp())
    expected = {
        "tl.sigmoid(a)": sigmoid,
        "tl.sigmoid(a) * a": sigmoid * x,
        "a / (tl.exp(-a) + 1)": sigmoid * x,
        "2 / (1 + tl.exp(-a))": sigmoid * 2,
        "1 / (1 + tl.exp(1 - a))": 1 / (1 + (1 - x.double()).exp()),
    }
    for text, result in evaluate(expected, torch.float32, x).items():
        assert_close(result, expected[text].float(), equal_nan=True, msg=text)


def test_a_long_loop_keeps_few_constants(monkeypatch):
    @triton.jit
    def kernel(x, target, n):
        at, total = tl.program_id(0) * 256 + tl.arange(0, 256), tl.zeros((256,), tl.float32)
        for k in range(n):
            total = total * 0.5 + tl.load(x + (at * 7 + k) % 1000)
        tl.store(target + at, total)

    monkeypatch.setattr(tape, "_CONSTANT_BYTES", 1 << 17)
    target = torch.empty(8192)
    eager(kernel)[(32,)](torch.ones(1000), target, 100)
    assert_close(target, torch.full_like(target, 2))
    (plan,) = plans._cache.plans.values()
    assert plan.size < 100 * target.numel() * 8 / 4
