"""Generated loops whose rounds may or may not be independent. Their text also runs on NumPy."""

import random

import numpy as np
import pytest
import torch
import triton

from gpuguard import eager
from gpuguard._core.policy import settings

from .generator import Pointer, numpy_scope
from .support import define

PROGRAM_SPACE = 2048


def looping_kernel(pick):
    def place():
        return pick(
            [
                *["moving + row * 8 + column"] * 2,
                "own + k * 32 + row * 8 + column",
                "own + row * 256 + k * 8 + column",  # tiles side by side
                "own + row * 64 + k * 8 + column",  # which run into the next row
                "own + (k + 1) * 32 + row * 8 + column",
                "own + k * 31 + row * 8 + column",
                "own + (20 - k) * 32 + row * 8 + column",
                "own + (k & 3) * 32 + row * 8 + column",
                "own + row * 8 + column",
                "own + (tl.load(data + k) & 7) * 32 + row * 8 + column",
                "spare + count * 32 + row * 8 + column",
            ]
        )

    def mask():
        return pick(
            ["", "", ", column < 5", ", k * 8 + column < n * 7", ", row < pid", ", row + k != column", ", k != 2"]
        )

    def load():
        inputs = ["data + (k + pid * n) * 32 + row * 8 + column", "data + column + row * 0"]
        chosen = mask()
        source = pick([usual, usual, place(), *inputs])
        return f"tl.load({source}{chosen}{chosen and ', 3'})"

    def statement():
        inner = "spare + k * 128 + j * 32 + row * 8 + column"
        condition = pick(["k % 3 == 0", "pid + k < 4", "tl.load(data + k) > 0"])
        return pick(
            [
                *[f"tl.store({pick([usual, usual, place()])}, {load()} * 2 + k + early{mask()})"] * 3,
                f"total = total {pick('+-')} {load()} * {pick(['k', 'count', 'early', '1'])}",
                f"peak = tl.maximum(peak, {pick([load(), f'tl.sum({load()} + row, 1)[:, None]'])})",
                f"tl.atomic_add({pick(['sums + column + row', 'sums + k + row * column', usual])}, {load()}{mask()})",
                f"if {condition}: tl.store({usual}, k + row + column)",
                f"for j in range({pick(['4', 'k & 3'])}): tl.store({inner}, {load()})",
                pick([f"total = total * 3 + {load()}", f"tl.store({usual}, total)", "count += 1", "count += k & 1"]),
            ]
        )

    usual = place()
    bounds = pick(["n", "n", "pid, n", "pid + 4", "pid, n, tl.num_programs(0)", "tl.load(data + pid) & 7", "2, n, 3"])
    return f"""
    def kernel(first, second, sums, data, n):
        pid, row, column = tl.program_id(0), tl.arange(0, 4)[:, None], tl.arange(0, 8)[None, :]
        own, spare, count = first + pid * {PROGRAM_SPACE}, second + pid * {PROGRAM_SPACE}, pid * 0
        moving, early = own + 64, tl.load(own + 64 + row * 8 + column)
        total, peak = early * 2, row + column
        for k in range({bounds}):
            {statement()}
            {statement()}
            {pick([statement(), "pass"])}
            moving += {pick(["32", "32", "32", "16", "0", "32 + pid"])}
            {pick(["count += 1", "pass"])}
        tl.store(moving + row * 8 + column, total + 3 * peak + count + early)
    """


def check(seed, monkeypatch):
    pick = random.Random(seed).choice
    source, programs, n = looping_kernel(pick), pick([1, 3, 4]), pick([5, 11, 12])
    kernel, numbers = triton.jit(define(source)), np.random.default_rng(seed)
    arrays = [numbers.integers(-20, 20, 4 * PROGRAM_SPACE, np.int32) for _ in range(4)]
    results = {}
    for attempt, rewrites in enumerate((True, True, False)):
        monkeypatch.setattr(settings, "rewrites", rewrites)
        results[attempt] = [torch.tensor(array) for array in arrays]
        eager(kernel)[(programs,)](*results[attempt], n)
    for program in range(programs):
        define(source, **numpy_scope((program, 0, 0), (programs, 1, 1)))(*map(Pointer, arrays), np.int32(n))
    for attempt, tensors in results.items():
        for tensor, array in zip(tensors, arrays, strict=True):
            np.testing.assert_array_equal(tensor.numpy(), array, f"seed {seed}, launch {attempt}:{source}")


@pytest.mark.parametrize("seed", range(50))
def test_generated_loops_match_numpy_with_and_without_rewrites(seed, monkeypatch, batch_elements):
    if seed % 2:
        batch_elements(256 << seed % 4)  # a batch then holds few rounds, and runs in strips
    check(seed, monkeypatch)
