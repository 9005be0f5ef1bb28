"""What the guard costs, as ratios within one run. With no card, run it on the simulator:

python tests/simgpu/simgpu --gpu rtx4090 --no-kernels -- python benchmarks/overhead.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

import torch
import triton
import triton.language as tl

import gpuguard

ROUNDS = 41
COLD_ROUNDS = 21


@triton.jit
def softmax_rows(source, target, width, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * width + tl.arange(0, BLOCK)
    row = tl.load(source + offsets)
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(target + offsets, weights / tl.sum(weights, 0))


def seconds(call, repeats):
    start = time.thread_time()
    for _ in range(repeats):
        call()
    return time.thread_time() - start


def ratio(measure, baseline):
    """The median over alternating rounds, so that a busy machine slows both sides alike."""
    return statistics.median(measure() / baseline() for _ in range(ROUNDS))


def cold_ratio(measure, baseline):
    """Of the quickest runs: all that disturbs a fresh process adds to its time."""
    measured, baselines = zip(*((measure(), baseline()) for _ in range(COLD_ROUNDS)), strict=True)
    return min(measured) / min(baselines)


def in_mode(mode, call, repeats):
    def measure():
        gpuguard.configure(mode=mode)
        call()
        return seconds(call, repeats)

    return measure


def child(*arguments, **variables):
    done = subprocess.run([sys.executable, *arguments], env=os.environ | variables, check=True, stdout=subprocess.PIPE)
    return float(done.stdout)


def healthy_calls():
    x = torch.randn(8, 64).cuda()
    heads = torch.randn(1, 2, 16, 64).half().cuda()
    compiled = torch.compile(lambda x: x.sin() + 1)
    tuned = triton.autotune([triton.Config({"BLOCK": 64}, num_warps=n) for n in (1, 2)], ["width"])(softmax_rows)
    calls = {
        "warm compiled call": (lambda: compiled(x), 500),
        "SDPA call": (lambda: torch.nn.functional.scaled_dot_product_attention(heads, heads, heads), 20),
        "warm Triton launch": (lambda: softmax_rows[(8,)](x, x, 64, BLOCK=64), 1000),
        "warm autotuned launch": (lambda: tuned[(8,)](x, x, 64), 1000),
    }
    for name, (call, repeats) in calls.items():
        yield f"{name} / guard off", ratio(in_mode("fallback", call, repeats), in_mode("off", call, repeats))
    gpuguard.configure(mode="fallback")


def first_compile(what):
    """Runs in a child with empty caches. Guards that wait for Inductor's import are put in place within this time."""
    x = torch.randn(8, 64).cuda()
    start = time.perf_counter()
    if what == "kernel":
        softmax_rows[(8,)](x, x, 64, BLOCK=64)
    else:
        torch.compile(lambda x: x.softmax(-1).sin())(x)
    print(time.perf_counter() - start)


def cold_compile(what, mode):
    with tempfile.TemporaryDirectory() as cache:
        caches = {"TRITON_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        return child(__file__, what, GPUGUARD_MODE=mode, **caches)


def cold_starts():
    for what in ("kernel", "graph"):
        guarded, bare = (partial(cold_compile, what, mode) for mode in ("fallback", "off"))
        yield f"first compile of a {what} / guard off", cold_ratio(guarded, bare)


def after_a_fallback():
    gpuguard.configure(force="compile,triton")
    x = torch.randn(512, 1024).cuda()
    y = torch.empty_like(x)

    def function(x):
        return x.softmax(-1).sin()

    rescued, plain = torch.compile(function), torch.compile(lambda x: function(x), backend="eager")
    pairs = {
        "compiled call / the eager backend": (lambda: rescued(x), lambda: plain(x)),
        "Triton launch / gpuguard.eager": (
            lambda: softmax_rows[(512,)](x, y, 1024, BLOCK=1024),
            lambda: gpuguard.eager(softmax_rows)[(512,)](x, y, 1024, BLOCK=1024),
        ),
    }
    for name, (guarded, direct) in pairs.items():
        measure, baseline = in_mode("fallback", guarded, 10), in_mode("fallback", direct, 10)
        yield f"after a fallback: {name}", ratio(measure, baseline)


if __name__ == "__main__":
    torch.set_num_threads(1)
    if len(sys.argv) > 1:
        first_compile(sys.argv[1])
    else:
        print(f"torch {torch.__version__}, Triton {triton.__version__}, {torch.cuda.get_device_name()}")
        for group in (healthy_calls, cold_starts, after_a_fallback):
            for label, value in group():
                print(f"{value:6.3f}  {label}")
