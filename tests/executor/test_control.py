"""Control flow that the generated kernels lack: calls, and plans that branch."""

import pytest
import torch
import triton
import triton.language as tl

from gpuguard import eager
from gpuguard._executor import grid
from gpuguard._executor.runtime import plans

from .support import every_triton

pytestmark = every_triton


def collatz_steps(number):
    steps = 0
    while number != 1:
        number, steps = number // 2 if number % 2 == 0 else 3 * number + 1, steps + 1
    return steps


@triton.jit
def successor(number):
    if number % 2 == 0:
        return number // 2
    return 3 * number + 1


@triton.jit(noinline=True)
def count_call(calls):
    tl.store(calls, tl.load(calls) + 1)


@triton.jit
def collatz(numbers, calls):
    count_call(calls + tl.program_id(0))
    number, steps = tl.load(numbers + tl.program_id(0)), 0
    if number < 1:
        return
    while number != 1:
        number = successor(number)
        steps += 1
    tl.store(numbers + tl.program_id(0), steps)


@pytest.fixture
def traces(monkeypatch):
    found, trace = [], grid._trace
    monkeypatch.setattr(grid, "_trace", lambda *args, **kwargs: (found.append(args), trace(*args, **kwargs)))
    return found


def test_a_plan_follows_known_branches_and_resumes_without_repeating_an_effect(traces):
    calls = torch.zeros(4)
    for launch, (numbers, traced) in enumerate([([6, 0, 3, 1], 1), ([6, 0, 7, 1], 2), ([6, -4, 3, 1], 2)], start=1):
        tensor = torch.tensor(numbers, dtype=torch.int32)
        eager(collatz)[(4,)](tensor, calls)
        assert tensor.tolist() == [collatz_steps(number) if number > 0 else number for number in numbers]
        assert (calls.tolist(), len(traces)) == ([launch] * 4, traced)


def test_a_scalar_that_steers_nothing_needs_no_new_plan(traces):
    @triton.jit
    def kernel(x, rate, step, n):
        at = tl.arange(0, 4)
        tl.store(x + at, rate * step, at < n)

    x = torch.zeros(4)
    for rate, step, n, traced in [(0.5, 3, 3, 1), (0.25, 5, 3, 1), (1e39, 5, 2, 2)]:
        eager(kernel)[(1,)](x, rate, step, n)
        assert torch.equal(x[:n], torch.tensor([rate] * n) * step)
        assert len(traces) == traced


def test_a_plan_too_large_to_keep_still_runs(monkeypatch, traces):
    monkeypatch.setattr(plans, "CACHE_BYTES", 2000)
    for _ in range(2):
        numbers = torch.tensor([27, 9], dtype=torch.int32)
        eager(collatz)[(2,)](numbers, torch.zeros(2))
        assert numbers.tolist() == [111, 19]
    assert len(traces) == 2


def test_loops_that_count_down_or_have_a_step_for_each_program():
    @triton.jit
    def kernel(sums, n):
        total, program = 0, tl.program_id(0)
        for index in range(n, program, -2):
            total = total * 3 + index
        for index in range(-program, n, program + 1):
            total = total * 3 + index
        tl.store(sums + program, total)

    sums = torch.zeros(9, dtype=torch.int32)
    eager(kernel)[(9,)](sums, 7)
    for program, total in enumerate(sums):
        indices = [*range(7, program, -2), *range(-program, 7, program + 1)]
        assert total == sum(index * 3**place for place, index in enumerate(reversed(indices)))


def test_a_callable_three_dimensional_grid():
    @triton.jit
    def kernel(target, DEPTH: tl.constexpr = 4):
        x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
        tl.store(target + (x * tl.num_programs(1) + y) * tl.num_programs(2) + z, x * 100 + y * 10 + z)

    target = torch.zeros(2, 3, 4, dtype=torch.int32)
    eager(kernel)[lambda meta: [2, torch.tensor(3), meta["DEPTH"]]](target)
    assert target.tolist() == [[[x * 100 + y * 10 + z for z in range(4)] for y in range(3)] for x in range(2)]


def test_printing_and_assertions(capsys):
    @triton.jit
    def kernel(x):
        values = tl.load(x + tl.program_id(0) * 2 + tl.arange(0, 2))
        tl.device_print("x (a \\ b)", values)
        tl.debug_barrier()
        tl.device_assert(values < 4, "too large")

    eager(kernel)[(2,)](torch.tensor([1, -2, 3, 4]))
    lines = capsys.readouterr().out.splitlines()
    assert (len(lines), lines[1]) == (4, "pid (0, 0, 0) idx (1) x (a \\ b): -2")
    with pytest.raises(RuntimeError, match="too large"):
        eager(kernel)[(2,)](torch.tensor([1, -2, 3, 4]), debug=True)
