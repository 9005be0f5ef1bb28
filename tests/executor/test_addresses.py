"""Pointers that are not tensors: a library's own pointer arguments, and pointers that a kernel makes from integers."""

import gc
import weakref

import pytest
import torch
import triton
import triton.language as tl

from gpuguard import eager

from .support import every_triton

pytestmark = every_triton


class Address:
    def __init__(self, address, dtype):
        self.data_ptr, self.dtype = lambda: address, dtype


@triton.jit
def backwards(last: tl.const, target):
    at = tl.arange(0, 4)
    tl.store(target + at, tl.load(last - at))


@pytest.mark.parametrize("tells_storage", [True, False])
def test_an_argument_needs_only_an_address_and_a_dtype(tells_storage):
    x, y = torch.arange(6.0), torch.empty(4)
    last = Address(x[5:].data_ptr(), torch.float32)
    last.untyped_storage = x.untyped_storage if tells_storage else lambda: last
    eager(backwards)[(1,)](last, y)
    assert y.tolist() == [5, 4, 3, 2]
    with pytest.raises(ValueError, match=r"last .* belongs to no live tensor"):
        eager(backwards)[(1,)](Address(4096, torch.float32), y)
    with pytest.raises(ValueError, match="last is not aligned"):
        eager(backwards)[(1,)](Address(x.data_ptr() + 18, torch.float32), y)


def addresses(tensors):
    return torch.tensor([0 if tensor is None else tensor.data_ptr() for tensor in tensors])


@triton.jit
def grouped_products(lefts, rights, targets, depths):
    group, at = tl.program_id(0), tl.arange(0, 16)
    left, right = tl.load(lefts + group).to(tl.pointer_type(tl.float16)), tl.load(rights + group)
    depth, total = tl.load(depths + group), tl.zeros((16, 16), tl.float32)
    for start in range(0, depth, 16):
        a = tl.load(left + at[:, None] * depth + start + at[None, :])
        b = tl.load(right.to(tl.pointer_type(tl.float16)) + (start + at[:, None]) * 16 + at[None, :])
        total += tl.dot(a, b)
    tl.store(tl.load(targets + group).to(tl.pointer_type(tl.float32)) + at[:, None] * 16 + at[None, :], total)


def test_a_grouped_matrix_product():
    depths = [16, 80, 32]
    for _ in range(2):
        lefts, rights = (
            [torch.randint(-3, 4, shape(k)).half() for k in depths] for shape in (lambda k: (16, k), lambda k: (k, 16))
        )
        targets = [torch.empty(16, 16) for _ in depths]
        eager(grouped_products)[(3,)](*map(addresses, (lefts, rights, targets)), torch.tensor(depths))
        for left, right, target in zip(lefts, rights, targets, strict=True):
            assert torch.equal(target, left.float() @ right.float())


@triton.jit
def swap_through_table(table, own, count):
    at, address = tl.arange(0, 4), tl.load(table + tl.program_id(0))
    other, before = address.to(tl.pointer_type(tl.int32)), tl.load(own + at)
    mask = (at < count) & (address != 0)
    tl.store(other + at, tl.load(other + at, mask) + 10, mask)
    tl.atomic_add(other, 100, address != 0)
    tl.store(own + 4 + at, before)


def test_stores_and_atomics_by_address_may_reach_an_argument_and_skip_null_pointers():
    own, other = torch.arange(8, dtype=torch.int32), torch.zeros(3, dtype=torch.int32)
    eager(swap_through_table)[(3,)](addresses([own, None, other]), own, 3)
    assert (own.tolist(), other.tolist()) == ([110, 11, 12, 3, 0, 1, 2, 3], [110, 10, 10])


def test_an_address_outside_every_live_tensor_is_an_error():
    own, other = torch.zeros(8, dtype=torch.int32), torch.zeros(3, dtype=torch.int32)
    table, storage = addresses([other]), weakref.ref(other.untyped_storage())
    with pytest.raises(IndexError, match=r"outside the storage|no live tensor"):
        eager(swap_through_table)[(1,)](table, own, 4)
    assert not other.any()
    with pytest.raises(IndexError, match="misaligned"):
        eager(swap_through_table)[(1,)](table + 2, own, 2)
    with pytest.raises(IndexError, match="the address 0x1000, which belongs to no live tensor"):
        eager(swap_through_table)[(1,)](torch.tensor([4096]), own, 2)
    del other
    gc.collect(1)
    assert storage() is None


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.int32, torch.float64], ids=str)
def test_any_integer_goes_through_a_pointer_and_back(dtype):
    @triton.jit
    def kernel(numbers, found, like):
        at = tl.arange(0, 64)
        left = tl.load(numbers + at).to(like.dtype)
        right = tl.load(numbers + 64 + at).to(like.dtype)
        tl.store(found + at, (tl.where(at % 2 == 0, left, right) + (at - 32)).to(tl.int64))

    numbers, found = torch.randint(-(2**63) + 512, 2**63 - 512, (2, 64)), torch.empty(64, dtype=torch.int64)
    numbers[:, :16] = torch.arange(-8, 8)
    eager(kernel)[(1,)](numbers, found, torch.empty(1, dtype=dtype))
    assert found.tolist() == [int(numbers[at % 2, at]) + (at - 32) * dtype.itemsize for at in range(64)]


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.float64], ids=str)
def test_a_pointer_keeps_all_64_bits_beside_other_pointers_and_after_any_offset(dtype):
    @triton.jit
    def kernel(numbers, found, x, y, rounds):
        program, at = tl.program_id(0), tl.arange(0, 16)
        number, is_even, found = tl.load(numbers + at), at % 2 == 0, found + program * 80 + at
        made, own = number.to(x.dtype), x + at
        tl.store(found, tl.where(is_even, made, own).to(tl.int64))
        tl.store(found + 16, tl.where(is_even, x + number, y - number).to(tl.int64))
        tl.store(found + 32, (made + (at - 8)).to(tl.pointer_type(tl.int32)).to(tl.int64))
        chosen = own
        if program == 1:
            chosen = made
        tl.store(found + 48, chosen.to(tl.int64))
        for _ in range(rounds):
            own += number
        tl.store(found + 64, own.to(tl.int64))

    numbers = torch.randint(-(2**63), 2**63 - 1, (16,), generator=torch.Generator().manual_seed(0))
    numbers[:6] = torch.tensor([2**63 - 1, -(2**63), 2**51, 2**52, -(2**51) - 1, 2**61 + 3])
    x, y, found = torch.empty(16, dtype=dtype), torch.empty(1, dtype=dtype), torch.empty(2, 5, 16, dtype=torch.int64)
    eager(kernel)[(2,)](numbers, found, x, y, 9)
    at, size = torch.arange(16), dtype.itemsize
    own, is_even, distance = x.data_ptr() + at * size, at % 2 == 0, numbers * size
    for program, chosen in enumerate((own, numbers)):
        either = torch.where(is_even, x.data_ptr() + distance, y.data_ptr() - distance)
        expected = [torch.where(is_even, numbers, own), either, numbers + (at - 8) * size, chosen, own + 9 * distance]
        assert found[program].tolist() == torch.stack(expected).tolist()


def test_a_misaligned_pointer_is_an_error_only_where_it_is_used():
    @triton.jit
    def kernel(left, right, found, USE: tl.constexpr):
        at = tl.arange(0, 8)
        words = (tl.where(at % 2 == 0, left, right) + at).to(tl.pointer_type(tl.int64)) + 1
        tl.store(found + at, words.to(tl.int64))
        tl.store(found + 8 + at, tl.load(words if USE else words.to(tl.pointer_type(tl.int8))))

    sides, found = [torch.arange(32, dtype=torch.int8) * sign for sign in (1, -1)], torch.empty(2, 8, dtype=torch.int64)
    eager(kernel)[(1,)](*sides, found, False)
    assert found[0].tolist() == [sides[at % 2].data_ptr() + at + 8 for at in range(8)]
    assert found[1].tolist() == [8, -9, 10, -11, 12, -13, 14, -15]
    with pytest.raises(IndexError):
        eager(kernel)[(1,)](*sides, found, True)


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("skip", [-3, -1, 1, 3, 7])
def test_a_misaligned_store_writes_nothing(dtype, skip):
    @triton.jit
    def kernel(target, skips, skip, like, FROM_DATA: tl.constexpr):
        start = target + (tl.load(skips) if FROM_DATA else skip)
        tl.store(start.to(like.dtype) + tl.arange(0, 4), 1)

    target = torch.zeros(64, dtype=torch.int8)
    for from_data in (False, True):
        with pytest.raises(IndexError):
            eager(kernel)[(1,)](target, torch.tensor([skip]), skip, torch.empty(1, dtype=dtype), from_data)
    assert not target.any()


def test_an_address_goes_through_an_integer_and_back():
    @triton.jit
    def kernel(x, found):
        moved = (x.to(tl.int64) + 8 + tl.arange(0, 2) * 4).to(tl.pointer_type(tl.float32))
        tl.store(x + tl.arange(0, 2), tl.load(tl.where(tl.arange(0, 2) == 0, moved, x + tl.arange(0, 2) * 0)))
        tl.store(found + tl.arange(0, 2), (moved + 1).to(tl.int64))

    x, found = torch.arange(4.0), torch.empty(2, dtype=torch.int64)
    eager(kernel)[(1,)](x, found)
    assert (x.tolist(), (found - x.data_ptr()).tolist()) == ([2, 0, 2, 3], [12, 16])
