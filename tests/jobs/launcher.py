"""Compiled kernels on a card with no C compiler. The simulator computes them from the bytes that it is given."""

import copy
import gc
import sys
import threading
import weakref
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close

import gpuguard
from gpuguard._launcher import driver
from gpuguard._selftest import graphs
from gpuguard._selftest.triton_workloads import trained_norm
from tests.jobs import kernels
from tests.jobs.scenarios import actions

RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))
REPAIRED = {("no-compiler", "repaired")}


@triton.jit
def mix(target, source, small, large, unsigned, ratio, flag, one, absent, BLOCK: tl.constexpr):
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(source + at * one).to(tl.float64) + small + (large >> 40) + (unsigned >> 60).to(tl.int32)
    if absent is not None:
        value += tl.load(absent)
    tl.store(target + at, tl.where(flag, value * ratio, 0.0))


@triton.jit
def in_tuples(pair, numbers, narrow: tl.float16, brain: tl.bfloat16, wide: tl.float64):
    total = tl.load(pair[1]).to(tl.float64) + numbers[0] + numbers[1][0] + numbers[1][1]
    tl.store(pair[0], total + narrow.to(tl.float64) + brain.to(tl.float32).to(tl.float64) + wide)


@triton.jit
def copy_block(target, source):
    target.store([0, 0], source.load([8, 16]))


@triton.jit
def copy_rows(target, source):
    rows = tl.make_tensor_descriptor(source, [32, 64], [64, 1], [8, 64])
    at = tl.program_id(0) * 512 + tl.arange(0, 8)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(target + at, rows.load([tl.program_id(0) * 8, 0]))


@triton.jit
def add_number(target, number):
    tl.store(target, tl.load(target) + number)


def a_library_that_only_asks_for_the_target():
    assert triton.runtime.driver.active.get_current_target().backend == "cuda"
    assert triton.runtime.driver.active.utils.get_device_properties(0)["max_shared_mem"] > 48 * 1024
    assert actions() == REPAIRED


def plain_tuned_and_trained():
    assert all(kernels.every_kind_of_launch())
    assert kernels.product(size=128, tile=128, num_stages=1, num_warps=8)  # over 48 KB of shared memory
    trained_norm("cuda")
    assert actions() == REPAIRED


def each_kind_of_argument():
    values = torch.randn(64)
    sources = [values.cuda(), torch.nn.Parameter(values.cuda()), values.pin_memory()]
    sources.append(triton.reinterpret(values.cuda().view(torch.int32), tl.float32))
    for turn, source in enumerate(sources * 2):
        target, small, ratio = torch.zeros(64, dtype=torch.float64).cuda(), -7 - 2 * turn, 0.5 + turn
        mix[(1, 2)](target, source, small, -3 << 40, 2**63 + 5, ratio, turn != 5, 1, None, BLOCK=32)
        assert_close(target.cpu(), (values.double() + small - 3 + 8) * ratio * (turn != 5))


def tuples_and_descriptors():
    if RELEASE < (3, 4):
        return
    from triton.tools.tensor_descriptor import TensorDescriptor

    for turn in range(3):
        target, matrix = torch.zeros(1, dtype=torch.float64).cuda(), torch.randn(32, 64).cuda()
        in_tuples[(1,)]((target, matrix), (turn + 2, (-(2**40), 0.25)), 1.5, 3.0 + turn, 0.1)
        assert_close(target.item(), matrix[0, 0].item() + 2 * turn + 6.85 - 2**40, rtol=0, atol=1e-3)
        block = torch.zeros(8, 16).cuda()
        copy_block[(1,)](*(TensorDescriptor.from_tensor(each, [8, 16]) for each in (block, matrix)))
        assert torch.equal(block, matrix[8:16, 16:32])


def a_descriptor_made_by_the_kernel():
    sizes = []
    triton.set_allocator(lambda size, *_: sizes.append(size) or torch.empty(size, dtype=torch.int8, device="cuda"))
    for _ in range(2):
        matrix, target = torch.randn(32, 64).cuda(), torch.zeros(32, 64).cuda()
        copy_rows[(4,)](target, matrix)
        assert torch.equal(target, matrix)
    assert sizes == [4 * 128] * 2


def a_graph_keeps_the_arguments_of_each_launch():
    """All launches of a kernel write their arguments to the same memory."""
    totals, graph = torch.zeros(3, 4, dtype=torch.int32).cuda(), torch.cuda.CUDAGraph()
    add_number[(1,)](totals[0], 2)
    with torch.cuda.graph(graph):
        for index in range(3):
            add_number[(1,)](totals[index], index + 3)
    assert totals[:, 0].tolist() == [2, 0, 0]
    add_number[(1,)](totals[0], 100)
    for _ in range(2):
        graph.replay()
    assert totals[:, 0].tolist() == [108, 8, 10]


def inductors_own_graphs():
    graphs.compile_workload("cuda")
    assert actions() == REPAIRED


def threads_share_a_kernel():
    totals = torch.zeros(8, 4, dtype=torch.int32).cuda()
    add_number[(1,)](totals[0], 2)

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(200):
                add_number[(1,)](totals[index], index + 2)

    interval, threads = sys.getswitchinterval(), [threading.Thread(target=work, args=[index]) for index in range(8)]
    sys.setswitchinterval(1e-6)
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    sys.setswitchinterval(interval)
    assert totals[:, 0].tolist() == [402, *range(600, 2000, 200)]


def mistakes_are_the_users():
    total = torch.zeros(1).cuda()
    for _ in range(2):
        add_number[(1,)](total, 2)
        with pytest.raises(ValueError, match=r"Pointer argument (\(at 0\) )?cannot be accessed from Triton"):
            add_number[(1,)](total.cpu(), 2)
        with pytest.raises(TypeError, match="'float' object cannot be interpreted as an integer"):
            add_number[(1.0,)](total, 2)
        with pytest.raises(RuntimeError, match=r"Triton Error \[CUDA\]: invalid argument"):
            add_number[(1, 70_000)](total, 2)
        add_number[(0,)](total, 2)
    assert total.item() == 4
    assert actions() <= REPAIRED


def the_driver_is_asked_about_another_cards_tensor():
    """Without peer access it refuses the address, and Triton raises. The simulator's cards all reach each other."""
    add_number[(1,)](torch.zeros(1).cuda(), 2)
    with mock.patch.object(driver.library(), "cuPointerGetAttribute", return_value=driver.INVALID_VALUE):
        add_number[(1,)](torch.zeros(1).cuda(), 2)
        with pytest.raises(ValueError, match="cannot be accessed"):
            add_number[(1,)](torch.zeros(1).cuda(1), 2)
    with torch.cuda.device(1):
        total = torch.zeros(1).cuda()
        for _ in range(2):
            add_number[(1,)](total, 2)
    assert total.item() == 4


def a_strict_scope_refuses_even_a_loaded_kernel():
    total = torch.zeros(1).cuda()
    add_number[(1,)](total, 2)
    for call in (lambda: add_number[(1,)](total, 2), lambda: torch.compile(torch.sin)(total)):
        with gpuguard.guard(mode="strict"), pytest.raises(gpuguard.GuardError, match="no-compiler"):
            call()
    with gpuguard.guard(mode="repair"):
        add_number[(1,)](total, 2)
    assert total.item() == 4


def no_tensor_is_kept_alive():
    gc.disable()
    for _ in range(2):
        total = torch.zeros(1, dtype=torch.float64).cuda()
        reference = weakref.ref(total)
        add_number[(1,)](total, 2)
        del total
    gc.enable()
    assert reference() is None


def train(backend="inductor", width=24):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(width, 16), torch.nn.GELU(), torch.nn.LayerNorm(16))
    exact, x = copy.deepcopy(model).double(), torch.randn(5, width)
    loss = torch.compile(lambda x: model(x).softmax(-1)[:, 0].sum(), fullgraph=True, backend=backend)
    model.cuda()
    with gpuguard.guard(mode="repair"):
        got = torch.autograd.grad(loss(x.cuda()), [*model.parameters()])
    wanted = torch.autograd.grad(exact(x.double()).softmax(-1)[:, 0].sum(), [*exact.parameters()])
    assert_close([each.cpu().double() for each in got], list(wanted), rtol=1e-4, atol=1e-5)
    assert actions() == REPAIRED


def a_back_end_that_calls_inductor_in_its_workers():
    from torch._inductor import async_compile, compile_fx, config

    with config.patch(compile_threads=2):
        async_compile.AsyncCompile.process_pool().submit(int).result()
        with mock.patch.object(async_compile.AsyncCompile, "use_process_pool", return_value=True, create=True):
            train(lambda graph, inputs: compile_fx.compile_fx(graph, inputs))
    async_compile.shutdown_compile_workers()


def a_launch_between_compiled_graphs():
    """Dynamo sees every frame that a compiled function calls, ours too."""
    kernel = add_number[(1,)](torch.ones(1).cuda(), 2)
    launch = kernel.run

    def function(x):
        y = x * 2
        torch._dynamo.graph_break()
        launch(1, 1, 1, 0, kernel.function, kernel.packed_metadata, None, None, None, y, 2)
        return y + 1

    compiled = torch.compile(function, backend="eager")
    for _ in range(2):
        assert compiled(torch.ones(1).cuda()).item() == 5
