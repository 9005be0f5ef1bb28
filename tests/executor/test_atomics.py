import operator

import pytest
import torch
import triton
import triton.language as tl

from gpuguard import eager

from .support import define, every_triton

pytestmark = every_triton
OPERATIONS = {
    "add": operator.add,
    "max": max,
    "min": min,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "xchg": lambda old, new: new,
}


def check_atomic(name, dtype, device="cpu"):
    """Any order of lanes would be right. The executor's is by program, and then by element."""
    kernel = define(f"""
    def kernel(memory, slots, values, found):
        at = tl.program_id(0) * 8 + tl.arange(0, 8)
        slot = tl.load(slots + at)
        tl.store(found + at, tl.atomic_{name}(memory + slot, tl.load(values + at), slot >= 0), slot >= 0)
    """)
    memory, values = (torch.randint(-50, 50, (count,)).to(dtype) for count in (6, 40))
    slots = torch.randint(-1, 5, (40,))
    if dtype.is_floating_point and name in ("max", "min"):
        values = values.abs().copysign(slots % 2 - 0.5)  # Triton issues positive and negative lanes in turn
    expected, olds = memory.tolist(), []
    for slot, value in zip(slots.tolist(), values.tolist(), strict=True):
        olds.append(expected[slot] if slot >= 0 else 0)
        if slot >= 0:
            expected[slot] = OPERATIONS[name](expected[slot], value)
    memory, found = memory.to(device), torch.zeros(40, dtype=dtype).to(device)
    eager(triton.jit(kernel))[(5,)](memory, slots.to(device), values.to(device), found)
    assert (memory.tolist(), found.tolist()) == (expected, olds)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.int32) for name in OPERATIONS]
    + [(name, dtype) for name in ("max", "min") for dtype in (torch.uint32, torch.float32)]
    + [("add", torch.float16), ("add", torch.int64)],
    ids=str,
)
def test_colliding_lanes_take_turns(name, dtype):
    check_atomic(name, dtype)


def test_additions_from_programs_that_are_all_alike(batch_elements):
    @triton.jit
    def kernel(count, columns, diagonals, windows):
        at = tl.arange(0, 4)
        tl.atomic_add(count, 1)
        tl.atomic_add(columns + at, at, at < 3)
        tl.atomic_add(diagonals + at[:, None] + at[None, :], 1)
        tl.atomic_add(windows + tl.program_id(0) + at, 1)

    batch_elements(32)
    tensors = [torch.zeros(size, dtype=torch.int32) for size in (1, 3, 7, 8)]
    eager(kernel)[(5,)](*tensors)
    assert [t.tolist() for t in tensors] == [[5], [0, 5, 10], [5, 10, 15, 20, 15, 10, 5], [1, 2, 3, 4, 4, 3, 2, 1]]


def test_the_last_program_to_arrive_sees_the_work_of_all(batch_elements):
    @triton.jit
    def kernel(parts, arrived, total):
        tl.store(parts + tl.program_id(0), tl.program_id(0))
        if tl.atomic_add(arrived, 1) == tl.num_programs(0) - 1:
            tl.store(total, tl.sum(tl.load(parts + tl.arange(0, 16)), 0))

    batch_elements(16)
    parts, arrived, total = (torch.zeros(size, dtype=torch.int32) for size in (16, 1, 1))
    eager(kernel)[(16,)](parts, arrived, total)
    assert total == 120


def test_a_work_queue_hands_out_each_item_once():
    @triton.jit
    def kernel(ticket, visits, count):
        item = tl.atomic_add(ticket, 1)
        while item < count:
            tl.store(visits + item, tl.load(visits + item) + 1)
            item = tl.atomic_add(ticket, 1)

    visits = torch.zeros(11)
    eager(kernel)[(4,)](torch.zeros(1, dtype=torch.int32), visits, 11)
    assert visits.eq(1).all()


def test_a_compare_and_swap_loop_makes_progress():
    @triton.jit
    def multiply(product):
        seen = tl.load(product)
        found = tl.atomic_cas(product, seen, seen * (tl.program_id(0) + 1))
        while found != seen:
            seen = found
            found = tl.atomic_cas(product, seen, seen * (tl.program_id(0) + 1))

    product = torch.ones(1, dtype=torch.int32)
    eager(multiply)[(5,)](product)
    assert product == 120


@pytest.mark.parametrize("statement", ["tl.atomic_add(x + at, 1)", "tl.atomic_or(x + at, 1, at != 1)"])
def test_an_atomic_outside_the_storage_is_an_error(statement):
    kernel = define(f"def kernel(x):\n    at = tl.arange(0, 4)\n    {statement}")
    with pytest.raises(IndexError, match=r"tt\.atomic_rmw"):
        eager(triton.jit(kernel))[(1,)](torch.zeros(3, dtype=torch.int32))


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32, torch.float16])
def test_additions_to_windows_that_overlap_all_count_on_several_threads(dtype):
    @triton.jit
    def kernel(sums, starts):
        tl.atomic_add(sums + tl.load(starts + tl.program_id(0)) + tl.arange(0, 256), 1)

    sums, starts, threads = torch.zeros(1024, dtype=dtype), torch.randint(768, (4000,)), torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        eager(kernel)[(len(starts),)](sums, starts)
    finally:
        torch.set_num_threads(threads)
    assert sums.tolist() == (starts[:, None] + torch.arange(256)).flatten().bincount(minlength=1024).tolist()
