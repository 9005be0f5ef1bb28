"""Launches on machines whose toolchain needs a route."""

import pytest
import torch
import triton
import triton.language as tl

import gpuguard
from gpuguard._core import state
from gpuguard._integrations.triton import toolchain_repair
from gpuguard._machine import triton_trials
from gpuguard._machine.ptxas import inspect_ptxas
from tests.jobs import kernels
from tests.jobs.scenarios import actions


def only_these_assemblers(*paths):
    state.reset()
    toolchain_repair.other_assemblers = lambda: map(inspect_ptxas, paths)


def misspelt_assembly(target):
    tl.store(target, tl.inline_asm_elementwise("move.u32 $0, 1;", "=r", [], tl.int32, True, 1))


def with_a_driver_for_ptx_8_2(old_ptxas, new_ptxas):
    """An fp8 product needs PTX 8.4."""
    only_these_assemblers()
    assert kernels.product("float8_e4m3fn")
    assert actions() == {("ptxas-missing", "fell-back")}
    assert "PTX 8.2: a PTX JIT compilation failed" in gpuguard.report()["events"][0]["evidence"]["no repair"]
    with gpuguard.guard(mode="repair"), pytest.raises(gpuguard.GuardError, match="ptxas-missing"):
        kernels.product("float8_e4m3fn")

    only_these_assemblers()
    assert kernels.normalise(triton.jit(kernels.normalise_rows), BLOCK=64, enable_fp_fusion=False)
    assert actions() == {("ptxas-missing", "fell-back")}

    only_these_assemblers(old_ptxas, new_ptxas)
    assert kernels.product("float8_e4m3fn")
    (event,) = gpuguard.report()["events"]
    assert event["action"] == "repaired"
    assert "PTX 8.5" in event["detail"]

    only_these_assemblers(new_ptxas)
    with pytest.raises(triton.runtime.errors.PTXASError, match="known instruction"):
        triton.jit(misspelt_assembly)[(1,)](torch.zeros(1, dtype=torch.int32, device="cuda"))
    assert not actions()


def count_trials():
    trials, run = [], triton_trials.compile_in_child
    triton_trials.compile_in_child = lambda *args: trials.append(args) or run(*args)
    return trials


def a_large_product_twice():
    """The second time as a new process would: with nothing remembered but what is on disk."""
    trials = count_trials()
    for _ in range(2):
        state.reset()
        kernels.product(tile=64, size=64, num_stages=1)
    return len(trials)


def softmax_of_product(left, right, target):
    cells = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    product = tl.dot(tl.load(left + cells), tl.load(right + cells))
    tl.store(target + cells, product - tl.max(product, 1)[:, None])


def products_on_volta():
    trials = count_trials()
    kernels.product()
    assert (trials, actions()) == ([], set())
    a, b = (torch.randn(32, 32, device="cuda").half() for _ in range(2))
    result, product = torch.zeros(32, 32, device="cuda"), a.float() @ b.float()
    triton.jit(softmax_of_product)[(1,)](a, b, result)
    torch.testing.assert_close(result, product - product.amax(1, keepdim=True), atol=1e-3, rtol=1e-3)
    return len(trials)
