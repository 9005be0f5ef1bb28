"""How `gpuguard explain` scales with the log: CPU time and peak memory of the whole command. Needs Linux.

Usage: python benchmarks/explain.py [MEGABYTES ...]
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

MEGABYTE = 10**6
FAILURE = "\nRuntimeError: Failed to find C compiler. Please specify via CC environment variable.\n"


def training(numbers):
    return (
        f"[rank{numbers.randrange(8)}]: 2026-01-05 10:{numbers.randrange(60):02} \x1b[32mINFO\x1b[0m "
        f"step {numbers.randrange(10**6)} loss {numbers.random():.5f} run {numbers.getrandbits(48):x}\n"
    )


def tracebacks(numbers):
    return (
        f'Traceback (most recent call last):\n  File "/env/site-packages/data/load.py", line {numbers.randrange(99)}, '
        f"in read\n    open(path)\nFileNotFoundError: [Errno 2] No such file or directory: '{numbers.random()}.png'\n"
    )


SHAPES = {
    "a training log": training,
    "the same on one line": lambda numbers: training(numbers).replace("\n", " "),
    "one endless word": lambda numbers: f"{numbers.getrandbits(512):x}",
    "nothing but tracebacks": tracebacks,
    "unfinished messages": lambda numbers: "LLVM ERROR: Cannot select: at 1:1: mlir:: Value 'sm_ C1083: \\n \x1b[ ",
}


def write_log(path, shape, megabytes):
    numbers, text = random.Random(0), []
    size = 0
    while size < MEGABYTE:
        text.append(shape(numbers))
        size += len(text[-1])
    with path.open("w") as file:
        for _ in range(megabytes):
            file.write("".join(text)[:MEGABYTE])
        file.write(FAILURE)


def measure(path):
    command = [sys.executable, "-m", "gpuguard", "explain", "--json", str(path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        found = json.load(child.stdout)["diagnoses"]
        usage = os.wait4(child.pid, 0)[2]
    if "no-compiler" not in [diagnosis["code"] for diagnosis in found]:
        sys.exit(f"the failure at the end of the log was missed: {found}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    sizes = [int(size) for size in sys.argv[1:]] or [10, 100]
    print("| log | " + " | ".join(f"{size} MB" for size in sizes) + " | time, last / first |")
    print("|---" * (len(sizes) + 2) + "|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "job.log")
        for name, shape in SHAPES.items():
            results = []
            for size in sizes:
                write_log(path, shape, size)
                results.append(measure(path))
            cells = " | ".join(f"{seconds:.1f} s, {memory:.0f} MiB" for seconds, memory in results)
            print(f"| {name} | {cells} | {results[-1][0] / results[0][0]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
