"""What an older card lacks, against float64."""

import gpuguard  # isort: skip

import itertools
import os

import pytest
import torch
from torch.testing import assert_close

from tests.jobs.scenarios import actions

FP8 = torch.float8_e4m3fn


def near(got, want):
    assert got.is_cuda
    assert_close(got.double().cpu(), want, rtol=torch.finfo(got.dtype).eps, atol=1e-4 * want.abs().max().item())


def scaled_products():
    torch.manual_seed(0)
    a, b = ((torch.randn(rows, 64) * 100).clamp(-448, 448).to(FP8) for rows in (48, 32))  # the sums overflow float16
    operands, sums = (a.cuda(), b.cuda().t()), a.double() @ b.double().T
    by_tensor, by_row = (torch.tensor(0.01), torch.tensor(0.003)), (torch.rand(48, 1) / 100, torch.rand(1, 32) / 100)
    for scales, dtype, has_bias in (
        *itertools.product([by_tensor], (torch.float16, torch.bfloat16), (0, 1)),
        (by_row, torch.bfloat16, 1),
        (by_tensor, torch.float32, 0),
    ):
        bias = torch.randn(32).to(dtype)
        got = torch._scaled_mm(
            *operands, *(each.cuda() for each in scales), bias.cuda() if has_bias else None, out_dtype=dtype
        )
        assert got.dtype == dtype
        near(got, sums * scales[0].double() * scales[1].double() + bias.double() * has_bias)
    one = torch.ones((), device="cuda")
    assert torch._scaled_mm(*operands, one, one).float().abs().max() == 448
    if scaled_mm := getattr(torch.nn.functional, "scaled_mm", None):
        recipe = torch.nn.functional.ScalingType.TensorWise
        near(scaled_mm(*operands, one, recipe, one, recipe), sums)
    for backend in ("aot_eager", "inductor"):
        compiled = torch.compile(lambda *args: torch._scaled_mm(*args, out_dtype=torch.float32), backend=backend)
        near(compiled(*operands, one, one.clone()), sums)
    assert actions() == {("dtype-unsupported-on-gpu", "fell-back")}
    for wrong in ((a.cuda(), b.cuda()), (a.cuda()[:, :8], b.cuda()[:, :8].t())):
        with pytest.raises(RuntimeError) as raised:
            torch._scaled_mm(*wrong, one, one, out_dtype=torch.float16)
        assert not isinstance(raised.value, gpuguard.GuardError)
    with gpuguard.guard(mode="repair"), pytest.raises(gpuguard.GuardError):
        torch._scaled_mm(*operands, one, one)
    with pytest.raises(NotImplementedError, match="SparseCPU"):  # a device for which torch has no kernel
        torch._scaled_mm(*[torch.ones(16, 16).to_sparse()] * 2, one.cpu(), one.cpu())


def grouped_products():
    ends = torch.tensor([16, 16, 48], dtype=torch.int32, device="cuda")
    rows, experts, target = (torch.randn(*shape).bfloat16() for shape in ((48, 32), (3, 16, 32), (48, 16)))
    given, wide = ([each.to(*how).requires_grad_() for each in (rows, experts)] for how in (["cuda"], [torch.float64]))
    got, want = (
        torch._grouped_mm(given[0], given[1].mT, ends),
        torch.cat([wide[0][:16] @ wide[1][0].T, wide[0][16:] @ wide[1][2].T]),
    )
    near(got.detach(), want.detach())
    for pair in zip(
        torch.autograd.grad(got, given, target.cuda()), torch.autograd.grad(want, wide, target.double()), strict=True
    ):
        near(*pair)
    near(torch._grouped_mm(experts.cuda(), experts.cuda().mT), experts.double() @ experts.double().mT)
    by_columns = torch.cat([experts[0].double() @ rows[:16].double().T, experts[2].double() @ rows[16:].double().T], 1)
    near(torch._grouped_mm(experts.cuda(), rows.cuda().T, ends), by_columns)


def long_bfloat16_attention():
    attend = torch.nn.functional.scaled_dot_product_attention
    inputs = [torch.randn(1, 2, 12_000, 8).bfloat16().cuda().requires_grad_() for _ in range(3)]
    attend(*(each[:, :, :100] for each in inputs))
    assert actions() == set()
    got = attend(*inputs, is_causal=True)
    gradients = torch.autograd.grad(got.float().square().sum(), inputs)
    assert torch.cuda.max_memory_allocated() < 2 * 12_000**2 * 2  # half of the scores
    wide = [each.detach().cpu().float().requires_grad_() for each in inputs]
    want = attend(*wide, is_causal=True)
    for ours, theirs in zip((got, *gradients), (want, *torch.autograd.grad(want.square().sum(), wide)), strict=True):
        assert (ours.cpu() - theirs).norm() / theirs.norm() < 1e-2


def allocator():
    return (
        torch.ones(2, device="cuda").sum().item(),
        torch.cuda.get_allocator_backend(),
        os.environ["PYTORCH_CUDA_ALLOC_CONF"],
    )
