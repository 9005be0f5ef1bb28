"""Hand-written Triton kernels. Each launch is compared with torch on the CPU, whether it ran compiled or not."""

import gc
import threading
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close

import gpuguard
from tests.jobs.scenarios import actions

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def normalise_rows(source, target, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0) * width + columns
    row = tl.load(source + offsets, mask=columns < width, other=0).to(tl.float32)
    tl.store(target + offsets, row / tl.sqrt(tl.sum(row * row, 0)), mask=columns < width)


def accumulate(source, total, BLOCK: tl.constexpr = 8):
    tl.static_assert(BLOCK == 8)
    tl.store(total + tl.arange(0, BLOCK), tl.load(total + tl.arange(0, BLOCK)) + tl.load(source + tl.arange(0, BLOCK)))


def multiply(left, right, target, size, TILE: tl.constexpr):
    rows, columns = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, size, TILE):
        inner = start + tl.arange(0, TILE)
        a = tl.load(left + rows[:, None] * size + inner[None, :])
        total += tl.dot(a, tl.load(right + inner[:, None] * size + columns[None, :]))
    tl.store(target + rows[:, None] * size + columns[None, :], total)


def read_clock(target):
    tl.store(target, 1)
    tl.store(target, tl.inline_asm_elementwise("mov.u32 $0, %clock;", "=r", [], tl.int32, False, 1))


def normalise(kernel=None, device=DEVICE, **constants):
    """Launch it, and return whether the values are right."""
    kernel, constants = (kernel, constants) if kernel else (triton.jit(normalise_rows), {"BLOCK": 64})
    x, y = torch.randn(5, 40), torch.zeros(5, 40, device=device)
    kernel[(5,)](x.to(device), y, 40, **constants)
    return torch.allclose(y.cpu(), x / x.norm(dim=1, keepdim=True), atol=1e-6)


def tuned_rows(**options):
    configs = [triton.Config({}, num_warps=warps) for warps in (1, 2)]
    sized = triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["width"])})
    return sized(triton.autotune(configs, key=["width"], **options)(triton.jit(normalise_rows)))


def product(dtype="float16", tile=32, size=64, kernel=None, **options):
    a, b = (torch.randn(size, size).to(getattr(torch, dtype)) for _ in range(2))
    c = torch.zeros(size, size, device=DEVICE)
    options = options if kernel else {"TILE": tile, **options}
    (kernel or triton.jit(multiply))[lambda meta: (size // meta["TILE"],) * 2](
        a.to(DEVICE), b.to(DEVICE), c, size, **options
    )
    return torch.allclose(c.cpu(), a.float() @ b.float(), atol=1e-2)


def every_kind_of_launch():
    return [normalise(), normalise(tuned_rows()), product()]


def on_each_card():
    for index in range(torch.cuda.device_count()):
        with torch.cuda.device(index):
            normalise(device=f"cuda:{index}")


def repaired_then_strict():
    kernel = triton.jit(normalise_rows)
    normalise(kernel, BLOCK=64)
    for fresh_or_compiled in (kernel, triton.jit(normalise_rows)):
        with gpuguard.guard(mode="strict"), pytest.raises(gpuguard.GuardError):
            normalise(fresh_or_compiled, BLOCK=64)
    with gpuguard.guard(mode="repair"):
        normalise(kernel, BLOCK=64)


def with_no_other_ptxas():
    """A test cannot remove the toolkits that this computer happens to have."""
    from gpuguard._integrations.triton import toolchain_repair

    toolchain_repair.other_assemblers = lambda: ()
    return every_kind_of_launch()


# ---- Scenarios with no C compiler, and a Triton whose launcher gpuguard does not recognise ----

FELL_BACK = {("no-compiler", "fell-back")}


def plain_tuned_and_heuristic():
    assert all(every_kind_of_launch())
    assert actions() == FELL_BACK


def a_tuned_kernel_runs_once():
    configs = [triton.Config({"BLOCK": size}) for size in (4, 8, 16)]  # only one passes the static_assert
    kernel, total = triton.autotune(configs, key=[])(triton.jit(accumulate)), torch.ones(8, device=DEVICE)
    kernel[(1,)](torch.full_like(total, 2), total)
    assert total.tolist() == [3] * 8


def untimed_choices_are_not_saved():
    if "cache_results" in triton.autotune.__code__.co_varnames:
        kernel = tuned_rows(cache_results=True)
        assert normalise(kernel)
        assert not list(Path(triton.knobs.cache.dir).rglob("*.autotune.json"))
        tuner = kernel.fn  # a later measurement of the same tuner is saved

        def measure():
            tuner.configs_timings = dict.fromkeys(tuner.configs, (1.0, 1.0, 1.0))

        with mock.patch("triton.runtime.autotuner.driver") as driver:  # the real one needs a C compiler
            driver.active.get_current_target.return_value = triton.backends.compiler.GPUTarget("cuda", 86, 32)
            tuner.check_disk_cache((41,), tuner.configs, measure)
        assert list(Path(triton.knobs.cache.dir).rglob("*.autotune.json"))


def hooks_run_once():
    kernel, calls = triton.jit(normalise_rows), []
    kernel.add_pre_run_hook(lambda *args, **kwargs: calls.append(kwargs["BLOCK"]))
    assert normalise(kernel, BLOCK=64)
    assert normalise(kernel, BLOCK=64)
    assert calls == [64, 64]


def a_registered_fallback_comes_first():
    calls, x = [], torch.zeros(8, device=DEVICE)
    fallbacks = (
        lambda source, total, BLOCK: calls.append(BLOCK),
        lambda a, b, block: calls.append(block),
        lambda *args, **kwargs: calls.append(kwargs["BLOCK"]),
        lambda source, total: calls.append(8),
    )
    for fallback in fallbacks:
        kernel = triton.autotune([triton.Config({"BLOCK": 8}, num_warps=n) for n in (1, 2)], [])(triton.jit(accumulate))
        gpuguard.register_fallback(kernel, fallback)
        kernel[(1,)](x + 1, x)
        kernel.fn[(1,)](x + 1, total=x, num_stages=2)
    assert calls == [8] * 8
    assert not x.any()


def what_cannot_run_raises_before_any_store():
    target = torch.zeros(1, dtype=torch.int32, device=DEVICE)
    with pytest.raises(RuntimeError) as caught:
        triton.jit(read_clock)[(1,)](target)
    assert "register_fallback" in f"{caught.value} {getattr(caught.value, '__notes__', '')}"
    assert not target.any()
    assert actions() == {("no-compiler", "raised")}


def kernel_bugs_surface():
    with pytest.raises(triton.CompilationError):
        normalise(triton.jit(normalise_rows), BLOCK=60)
    with pytest.raises(TypeError, match="BLOCK"):
        normalise(triton.jit(normalise_rows), num_warps=2)


def modes_without_fallback_refuse():
    for mode in ("strict", "repair"):
        for kernel, constants in ((triton.jit(normalise_rows), {"BLOCK": 64}), (tuned_rows(), {})):
            with gpuguard.guard(mode=mode), pytest.raises(gpuguard.GuardError, match="no-compiler"):
                normalise(kernel, **constants)


def a_scope_holds_in_an_eager_backward():
    class LaunchesInBackward(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            normalise()
            return gradient

    x = torch.ones(1, device=DEVICE, requires_grad=True)
    strict, lenient = gpuguard.guard(LaunchesInBackward.apply, mode="strict")(x), LaunchesInBackward.apply(x)
    lenient.backward()
    with pytest.raises(gpuguard.GuardError):
        strict.backward()


def inside_torch_compile():
    kernel = triton.jit(normalise_rows)

    def function(x):
        y = torch.empty_like(x)
        kernel[(3,)](x * 2, y, 40, BLOCK=64)
        return y + 1

    x = torch.randn(3, 40, device=DEVICE)
    assert_close(torch.compile(function, fullgraph=True)(x), x / x.norm(dim=1, keepdim=True) + 1)


def no_tensor_is_kept_alive():
    x = torch.ones(8, device=DEVICE)
    kernel, reference = triton.jit(accumulate), weakref.ref(x)
    kernel[(1,)](x, x)
    del x
    gc.collect()
    assert reference() is None


def sixteen_threads():
    """They all meet the first failure at once."""
    kernel, barrier, results = triton.jit(normalise_rows), threading.Barrier(16), []

    def work():
        barrier.wait()
        results.append(normalise(kernel, BLOCK=64))

    threads = [threading.Thread(target=work) for _ in range(16)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 16
    assert [event["count"] for event in gpuguard.report()["events"]] == [16]


# ---- Scenarios on a healthy sm_86 ----


def a_healthy_launch_is_untouched():
    x = torch.ones(8, device=DEVICE)
    assert isinstance(triton.jit(accumulate)[(1,)](x, x), triton.compiler.CompiledKernel)
    normalise(tuned_rows())
    assert not actions()


def mistakes_are_the_users():
    kernel_bugs_surface()
    with pytest.raises(ValueError, match="cpu tensor"):
        normalise(device="cpu")
    assert not actions()


def the_autotuner_prunes_by_itself():
    configs = [triton.Config({"TILE": 128}, num_stages=4, num_warps=8), triton.Config({"TILE": 16}, num_stages=1)]
    kernel = triton.autotune(configs, key=[])(triton.jit(multiply))
    product(size=256, kernel=kernel)
    assert kernel.best_config is configs[1]
    assert not actions()


def stages_are_lowered_until_it_fits():
    kernel = triton.jit(multiply)
    for _ in range(2):
        assert product(size=256, kernel=kernel, TILE=128, num_stages=4, num_warps=8)
    (event,) = gpuguard.report()["events"]
    assert (event["code"], event["action"], event["count"]) == ("shared-memory-exceeded", "repaired", 2)


def only_the_failing_specialisation_falls_back():
    kernel = triton.jit(multiply)
    assert product("float8_e4m3fn", kernel=kernel, TILE=32)
    assert product("float16", kernel=kernel, TILE=32)
    assert product("float8_e4m3fn", kernel=kernel, TILE=32)
    assert actions() == {("dtype-unsupported-on-gpu", "fell-back")}


def uninstalling_brings_the_error_back():
    gpuguard.uninstall()
    try:
        with pytest.raises(triton.CompilationError):
            product("float8_e4m3fn")
    finally:
        gpuguard.install()
    assert product("float8_e4m3fn")
