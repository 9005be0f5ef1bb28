"""The launcher that needs no C compiler beside Triton's own, as ratios of host time within one run. With no card:

python tests/simgpu/simgpu --gpu rtx4090 -- python benchmarks/launcher.py
"""

import os
import statistics
import tempfile
import time

import torch
import triton
import triton.language as tl

import gpuguard

ROUNDS, LAUNCHES = 101, 500


def three(source, target, count):
    tl.store(target, tl.load(source) + count)


def twenty(a, b, c, d, e, f, g, h, i, j, k, m, n, o, p, q, r, s, scale, shift):
    total = tl.load(b) + tl.load(c) + tl.load(d) + tl.load(e) + tl.load(f) + tl.load(g) + tl.load(h)
    tl.store(a, (total + i + j + k + m + n + o + p + q + r + s) * scale + shift)


def arguments(function):
    tensors = [torch.ones(8).cuda() for _ in range(8)]
    return (*tensors[:2], 7) if function is three else (*tensors, *range(3, 13), 0.5, 2.0)


def cpu_seconds():
    """With those of the compiler, which is a child."""
    return time.process_time() + sum(os.times()[2:4])


def first_launch(function):
    """From an empty cache, with Triton's driver made anew. Return the kernel's launch, and the seconds that it took."""
    kernel, args = triton.jit(function), arguments(function)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        start = cpu_seconds()
        triton.runtime.driver.set_active(triton.backends.backends["nvidia"].driver())
        kernel[(1,)](*args)
        return lambda: kernel[(1,)](*args), cpu_seconds() - start


def warm_seconds(launch):
    torch.cuda.synchronize()
    start = time.thread_time()
    for _ in range(LAUNCHES):
        launch()
    return (time.thread_time() - start) / LAUNCHES


def main():
    os.environ["SIMGPU_KERNELS"] = "0"  # the simulator would otherwise compute each kernel on this thread
    first_launch(three)  # what Triton imports and hashes only once
    tritons = {function: first_launch(function) for function in (three, twenty)}
    assert not gpuguard.report()["events"], "Triton's own launcher needs a C compiler"
    os.environ["CC"] = "no-such-compiler"
    for name in ("_find_compiler", "get_cc"):
        getattr(getattr(triton.runtime.build, name, None), "cache_clear", lambda: None)()
    ours = {function: first_launch(function) for function in (three, twenty)}
    assert [event["action"] for event in gpuguard.report()["events"]] == ["repaired"]
    print(f"Triton {triton.__version__}, {torch.cuda.get_device_name()}")
    for function, (launch, first) in ours.items():
        baseline, first_baseline = tritons[function]
        rounds = [(warm_seconds(launch), warm_seconds(baseline)) for _ in range(ROUNDS)]
        warm, best = statistics.median(mine / theirs for mine, theirs in rounds), min(theirs for _, theirs in rounds)
        print(f"{function.__name__} arguments: a warm launch takes {warm:.2f} times Triton's {best * 1e6:.1f} us")
        print(
            f"{function.__name__} arguments: the first takes {first / first_baseline:.2f} times {first_baseline:.2f} s"
        )


if __name__ == "__main__":
    main()
