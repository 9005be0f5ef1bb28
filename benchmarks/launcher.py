"""The launcher that needs no C compiler beside Triton's own, as ratios of host time within one run. With no card:

python tests/simgpu/simgpu --gpu rtx4090 --no-kernels -- python benchmarks/launcher.py
"""

import functools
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
    """From an empty cache, with Triton's driver made anew. Return ways to launch it again, and the seconds it took."""
    kernel, args = triton.jit(function), arguments(function)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        start = cpu_seconds()
        triton.runtime.driver.set_active(triton.backends.backends["nvidia"].driver())
        compiled = kernel[(1,)](*args)
        seconds = cpu_seconds() - start
    header = (1, 1, 1, 0, compiled.function, compiled.packed_metadata, None, None, None)
    return {
        "a warm launch": lambda: kernel[(1,)](*args),
        "the launcher alone": functools.partial(compiled.run, *header, *args),  # as Inductor calls it
    }, seconds


def warm_seconds(launch):
    torch.cuda.synchronize()
    start = time.thread_time()
    for _ in range(LAUNCHES):
        launch()
    return (time.thread_time() - start) / LAUNCHES


def main():
    first_launch(three)  # what Triton imports and hashes only once
    tritons = {function: first_launch(function) for function in (three, twenty)}
    assert not gpuguard.report()["events"], "Triton's own launcher needs a C compiler"
    os.environ["CC"] = "no-such-compiler"
    for name in ("_find_compiler", "get_cc"):
        getattr(getattr(triton.runtime.build, name, None), "cache_clear", lambda: None)()
    ours = {function: first_launch(function) for function in (three, twenty)}
    assert [event["action"] for event in gpuguard.report()["events"]] == ["repaired"]
    print(f"Triton {triton.__version__}, {torch.cuda.get_device_name()}")
    for function, (launches, first) in ours.items():
        baselines, first_baseline = tritons[function]
        print(f"{function.__name__} arguments, against Triton's own:")
        for name, launch in launches.items():
            rounds = [(warm_seconds(launch), warm_seconds(baselines[name])) for _ in range(ROUNDS)]
            ratio = statistics.median(mine / theirs for mine, theirs in rounds)
            print(f"  {name} takes {ratio:.2f} times {min(theirs for _, theirs in rounds) * 1e6:.1f} us")
        print(f"  the first launch takes {first / first_baseline:.2f} times {first_baseline:.2f} s")


if __name__ == "__main__":
    main()
