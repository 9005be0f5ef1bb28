"""Compiled kernels of many kinds, each compared with float64. Only copies touch the card, so torch need not know it."""

import functools
import json
import os
from pathlib import Path

import torch
import triton
import triton.language as tl
from packaging.version import Version
from torch.testing import assert_close
from triton.language.extra.cuda import libdevice

RELEASE = Version(triton.__version__)
SIDE, DEPTH = 64, 96


def on_card(kernel, grid, *arguments, **options):
    """Launch a function as a new kernel, and return its first argument."""
    arguments = [x.cuda() if torch.is_tensor(x) else x for x in arguments]
    triton.jit(kernel)[grid](*arguments, **options)
    return arguments[0].cpu().double()


def unwritten(*shape, dtype=torch.float32):
    return torch.full(shape, torch.nan, dtype=dtype)


def mix_rows(target, source, width):
    columns = tl.arange(0, 256)
    cells, is_inside = tl.program_id(0) * width + columns, columns < width
    row = tl.load(source + cells, is_inside, 0).to(target.dtype.element_ty)
    weights = tl.where(is_inside, tl.exp(row - tl.max(row, 0)), 0)
    waves = libdevice.sin(row * 1048576) + libdevice.pow(tl.abs(row) + 1, row) + libdevice.erf(row)
    tl.store(target + cells, weights / tl.sum(weights, 0) + tl.cumsum(row, 0) + waves + tl.argmax(row, 0), is_inside)


def reductions_and_functions(source_dtype, dtype):
    """So large an argument sends sin down its slow path, which has local memory and, in float64, a call."""
    source = torch.randn(3, 200).to(source_dtype)
    x = source.double()
    wanted = x.softmax(1) + x.cumsum(1) + (x * 1048576).sin() + (x.abs() + 1) ** x + x.erf() + x.argmax(1, True)
    tolerance = 100 * torch.finfo(dtype).eps
    assert_close(
        on_card(mix_rows, (3,), unwritten(3, 200, dtype=dtype), source, 200), wanted, atol=tolerance, rtol=tolerance
    )


def gather_up(totals, source, groups):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    values, group = tl.load(source + at), tl.load(groups + at)
    tl.atomic_add(totals + group % 5, values)
    tl.atomic_max(totals + 5 + group // 5, values)


def atomics():
    x, groups = torch.randn(512), torch.randint(15, (512,))
    sums = torch.zeros(5).double().index_add(0, groups % 5, x.double())
    peaks = torch.zeros(3).double().scatter_reduce(0, groups // 5, x.double(), "amax")
    assert_close(on_card(gather_up, (4,), torch.zeros(8), x, groups), torch.cat([sums, peaks]), atol=1e-4, rtol=0)


def multiply_tiles(target, left, right, depth, SIDE: tl.constexpr, TRANSPOSED: tl.constexpr):
    side, step = tl.arange(0, SIDE), tl.arange(0, 32)
    total = tl.zeros((SIDE, SIDE), target.dtype.element_ty)
    for start in range(0, depth, 32):
        inner = start + step
        a = tl.load(left + side[:, None] * depth + inner[None, :])
        cells = side[None, :] * depth + inner[:, None] if TRANSPOSED else inner[:, None] * SIDE + side[None, :]
        total += tl.dot(a, tl.load(right + cells))
    tl.store(target + side[:, None] * SIDE + side[None, :], total)


def product(dtype, is_transposed=False):
    """Of small whole numbers, so that every format holds them and the sums are exact."""
    a, b = (torch.randint(-7, 8, shape).to(dtype) for shape in ((SIDE, DEPTH), (DEPTH, SIDE)))
    target = torch.zeros(SIDE, SIDE, dtype=torch.float32 if dtype.is_floating_point else torch.int32)
    stored = b.T.contiguous() if is_transposed else b
    assert torch.equal(
        on_card(multiply_tiles, (1,), target, a, stored, DEPTH, SIDE, is_transposed), a.double() @ b.double()
    )


def attend(target, queries, keys, values):
    cells = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    scores = tl.dot(tl.load(queries + cells), tl.trans(tl.load(keys + cells)))
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    weights = (weights / tl.sum(weights, 1)[:, None]).to(tl.float16)
    tl.store(target + cells, tl.dot(weights, tl.load(values + cells)))


def attention():
    q, k, v = torch.randn(3, 32, 32).half().double()
    got = on_card(attend, (1,), unwritten(32, 32), q.half(), k.half(), v.half())
    assert_close(got, (q @ k.T).softmax(1) @ v, atol=5e-3, rtol=0)


def multiply_described(target, left, right, rows, depth):
    own_right = tl.make_tensor_descriptor(right, [depth, 64], [64, 1], [32, 64])
    own_target = tl.make_tensor_descriptor(target, [rows, 64], [64, 1], [32, 64])
    top, total = tl.program_id(0) * 32, tl.zeros((32, 64), tl.float32)
    for start in range(0, depth, 32):
        total = tl.dot(left.load([top, start]), own_right.load([start, 0]), total)
    own_target.store([top, 0], total)


def descriptors():
    """One from the host and two from the kernel, with tiles that reach past the tensors."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    a, b = (torch.randint(-7, 8, shape).half() for shape in ((50, 104), (104, 64)))
    got = on_card(
        multiply_described, (2,), unwritten(64, 64), TensorDescriptor.from_tensor(a.cuda(), [32, 32]), b, 50, 104
    )
    assert torch.equal(got[:50], a.double() @ b.double())
    assert got[50:].isnan().all()


def multiply_scaled(target, left, right, scales, FORMAT: tl.constexpr, BYTES: tl.constexpr):
    side, inner = tl.arange(0, 32), tl.arange(0, BYTES)
    a, b = (
        tl.load(left + side[:, None] * BYTES + inner[None, :]),
        tl.load(right + side[None, :] * BYTES + inner[:, None]),
    )
    own_scales = scales + side[:, None] * 4 + tl.arange(0, 4)[None, :]
    total = tl.dot_scaled(a, tl.load(own_scales), FORMAT, b, tl.load(own_scales + 128), FORMAT)
    tl.store(target + side[:, None] * 32 + side[None, :], total)


def scaled_product(name):
    codes, scales = (
        torch.randint(16, (2, 32, 128), dtype=torch.uint8),
        torch.randint(126, 129, (2, 32, 4), dtype=torch.uint8),
    )
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]).double()
    values = torch.cat([magnitudes, -magnitudes])[codes.long()]
    stored = codes[..., ::2] | codes[..., 1::2] << 4 if name == "e2m1" else values.to(torch.float8_e4m3fn)
    a, b = values * (scales - 127.0).exp2().repeat_interleave(32, 2)
    assert torch.equal(
        on_card(multiply_scaled, (1,), unwritten(32, 32), *stored, scales, name, stored.shape[2]), a @ b.T
    )


def checks_for(arch):
    """Those that this Triton compiles for this architecture."""
    partial = functools.partial
    yield partial(reductions_and_functions, torch.float16, torch.float32)
    yield partial(reductions_and_functions, torch.float64, torch.float64)
    yield partial(product, torch.float32)
    if arch >= 70:
        yield from (atomics, partial(product, torch.float16), partial(product, torch.float16, True))
    if arch >= 75:
        yield attention
    if arch >= 80:
        yield from (partial(product, torch.bfloat16), partial(product, torch.int8))
    if arch >= 89:
        yield from (partial(product, torch.float8_e4m3fn), partial(product, torch.float8_e5m2, True))
    if arch >= 120 and Version("3.4") <= RELEASE:
        yield from (descriptors, partial(scaled_product, "e4m3"), partial(scaled_product, "e2m1"))


def logged_launches():
    entries = map(json.loads, Path(os.environ["SIMGPU_LOG"]).read_text().splitlines())
    return [entry for entry in entries if (entry["event"], entry["api"]) == ("launch", "driver")]


def run_compiled(checks):
    """Each check must be one computed launch. Return the images and architectures that they ran as."""
    ran_as = set()
    for check in checks:
        torch.manual_seed(0)
        before = len(logged_launches())
        try:
            check()
        finally:
            launches = logged_launches()[before:]
            assert all(launch["computed"] for launch in launches), launches
        assert len(launches) == 1, check
        ran_as.add((launches[0]["image"], launches[0]["arch"]))
    return sorted(ran_as)


def on_each_card():
    ran_as = []
    for index in range(torch.cuda.device_count()):
        with torch.cuda.device(index):
            major, minor = torch.cuda.get_device_capability()
            ran_as += run_compiled(checks_for(10 * major + minor))
    return ran_as


def copy_block(target, source):
    tl.store(target + tl.arange(0, 128), tl.load(source + tl.arange(0, 128)))


def store_past_the_end():
    on_card(copy_block, (1,), torch.zeros(100), torch.zeros(128))
