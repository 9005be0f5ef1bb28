"""The executor beside the compiled kernel, which the simulator computes. GENERATED_KERNELS sets how many are tried."""

import math
import os
import random

import numpy as np
import torch
import triton
import triton.language as tl

from gpuguard import eager
from tests.executor import generator
from tests.executor.support import define
from tests.executor.test_generated_dots import tiled_kernel
from tests.executor.test_generated_loops import PROGRAM_SPACE, looping_kernel
from tests.jobs.checked_kernels import logged_launches

SEEDS = range(int(os.environ.get("GENERATED_KERNELS", 6)))


@triton.jit
def ordered_store(pointer, value, mask=None):
    """The generated kernels read what other threads of their program store, which on a card takes barriers."""
    tl.debug_barrier()
    tl.store(pointer, value, mask)
    tl.debug_barrier()


@triton.jit
def ordered_add(pointer, value, mask=None):
    tl.debug_barrier()
    tl.atomic_add(pointer, value, mask)
    tl.debug_barrier()


@triton.jit
def small_product(a, b):
    """A card's `tl.dot` takes no blocks this small."""
    return tl.sum(a[:, :, None] * b[None, :, :], 1)


def run_both(source, grid, tensors, *scalars, **options):
    """Pairs of each tensor as the executor leaves it, and as the compiled kernel does."""
    helpers = {name: getattr(generator, name) for name in ("quotient", "remainder", "product", "recurrence")}
    ordered = source.replace("tl.store(", "store(").replace("tl.atomic_add(", "add(")
    executed, compiled = ([tensor.cuda() for tensor in tensors] for _ in range(2))
    before = len(logged_launches())
    eager(triton.jit(define(source, **helpers)))[grid](*executed, *scalars)
    helpers |= {"store": ordered_store, "add": ordered_add, "product": small_product}
    triton.jit(define(ordered, **helpers))[grid](*compiled, *scalars, **options)
    assert [launch["computed"] for launch in logged_launches()[before:]] == [True]
    return [(ours.cpu(), theirs.cpu()) for ours, theirs in zip(executed, compiled, strict=True)]


def assert_alike(source, grid, tensors, *scalars):
    for executed, compiled in run_both(source, grid, tensors, *scalars):
        np.testing.assert_array_equal(executed.numpy(), compiled.numpy(), f"grid {grid}, {scalars}:\n{source}")


def whole_numbers(seed, limit, *sizes):
    numbers = np.random.default_rng(seed)
    return [torch.tensor(numbers.integers(-limit, limit, size, np.int32)) for size in sizes]


def generated_kernels(seeds=SEEDS):
    for seed in seeds:
        made = generator.Generator(seed)
        source, count = made.source(), math.prod(made.grid) * made.rows * made.columns
        tensors = whole_numbers(seed, 20, count, count, 2 * generator.MIDDLE, 2 * generator.MIDDLE, generator.SHORT)
        assert_alike(source, made.grid, tensors, made.random.randrange(2, 12), made.rows, made.columns)


def generated_loops(seeds=SEEDS):
    for seed in seeds:
        pick = random.Random(seed).choice
        source, programs, n = looping_kernel(pick), pick([1, 3, 4]), pick([5, 11, 12])
        assert_alike(source, (programs,), whole_numbers(seed, 20, *[4 * PROGRAM_SPACE] * 4), n)


def generated_products(seeds=SEEDS):
    for seed in seeds:
        a, b, c, d = whole_numbers(seed, 3, *[160 * 160] * 4)
        assert_alike(tiled_kernel(random.Random(seed).choice), (3, 3), [a.half(), b.half(), c.float(), d.half()], 4)


TYPES = {"float16": torch.half, "bfloat16": torch.bfloat16, "float32": torch.float32, "float64": torch.float64}
EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 1e-6, 65504.0, 1e30, math.inf, -math.inf, math.nan]


def float_expression(pick, depth):
    """Of operations that have one right answer, over mixed types, so that each promotion and rounding shows."""
    if not depth:
        return pick(list(TYPES))
    a, b = (float_expression(pick, depth - 1) for _ in range(2))
    wide = f"({a}).to(tl.{pick(['float32', 'float64'])})"
    return pick(
        [
            f"({a} {pick('+-*')} {b})",
            f"({a} {pick('+-*')} {pick(['0.1', '3', 'scalar', 'whole', '(whole > 0)'])})",
            f"({a}).to(tl.{pick(list(TYPES))})",
            f"tl.{pick(['maximum', 'minimum'])}({a}, {b}{pick(['', ', tl.PropagateNan.ALL'])})",
            f"tl.where({a} {pick(['<', '>=', '==', '!='])} {pick([b, '0.1', 'whole'])}, {a}, {pick([b, '0.1'])})",
            f"tl.{pick(['floor', 'ceil', 'abs'])}({wide})",
            f"tl.div_rn(({a}).to(tl.float32), ({b}).to(tl.float32))",
            f"(-{a})",
        ]
    )


def generated_floats(seeds=SEEDS):
    """Where products and sums are not fused, the two agree to the last bit."""
    for seed in seeds:
        pick = random.Random(seed).choice
        texts = [float_expression(pick, pick([1, 2, 3])) for _ in range(12)]
        lines = [
            f"def kernel(target, wholes, {', '.join(f'{name}s' for name in TYPES)}, scalar):",
            "at = tl.arange(0, 128)",
            *(f"{name} = tl.load({name}s + at)" for name in ("whole", *TYPES)),
            *(f"tl.store(target + {128 * row} + at, {text})" for row, text in enumerate(texts)),
        ]
        numbers = np.random.default_rng(seed)
        values = np.where(
            numbers.random((4, 128)) < 0.2, numbers.choice(EDGES, (4, 128)), numbers.normal(size=(4, 128))
        )
        operands = map(torch.Tensor.to, torch.tensor(values), TYPES.values())
        tensors = [torch.zeros(len(texts), 128).double(), *whole_numbers(seed, 3000, 128), *operands]
        results = run_both("\n    ".join(lines), (1,), tensors, 0.3, enable_fp_fusion=False)[0]
        for text, executed, compiled in zip(texts, *results, strict=True):
            np.testing.assert_array_equal(executed.numpy(), compiled.numpy(), f"seed {seed}: {text}")
