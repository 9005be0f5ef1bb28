"""What `--fix` adds to `gpuguard run` once an application has its side stack, and what a side stack adds to a Python.

`python -m benchmarks.second_start`, on Linux with the test dependencies. The wheels are the tests' small ones, beside
300 more packages, since a start reads only names. The launcher starts a stand-in for pip and then the job. The index
is deleted before the timed starts. The figures are the least CPU time of all the processes together.
"""

import resource
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.fix import wheels
from tests.fix.support import Sandbox

ROUNDS, PACKAGES = 21, 300
JOB = "import importlib.metadata, torch; assert importlib.metadata.version('torch') == torch.__version__ == {!r}"
OLD, NEW = "2.6.0+cu124", "2.7.1+cu128"


def application(folder):
    folder.mkdir()
    box = Sandbox(folder, env={"GPUGUARD_MODE": "off"})  # the stand-in for torch has nothing to patch
    box.install(*wheels.stack(box.old, OLD, "torchvision"))
    for number in range(PACKAGES):
        (box.site / f"package{number}").mkdir()
        (box.site / f"package{number}-1.0.dist-info").mkdir()
    return box


def launcher(box, version):
    (box.folder / "pip").touch()
    (box.folder / "job.py").write_text(JOB.format(version))
    lines = [f"'{box.python}' '{box.folder / name}'" for name in ("pip", "job.py")]
    (script := box.folder / "launch.sh").write_text("\n".join(["#!/bin/sh -e", *lines, ""]))
    return script


def cpu_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def best_milliseconds(commands):
    """In turns, so that a busy machine slows all alike."""
    times = {label: [] for label in commands}
    variables = {label: box.variables() for label, (box, *_) in commands.items()}
    for _ in range(ROUNDS):
        for label, (_, *command) in commands.items():
            start = cpu_seconds()
            subprocess.run(command, env=variables[label], check=True)
            times[label].append(cpu_seconds() - start)
    return {label: 1000 * min(each) for label, each in times.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        plain, fixed = (application(Path(scratch, name)) for name in ("plain", "fixed"))
        wheels.stack(fixed.index, NEW, "torchvision")
        wheels.write_index(fixed.index)
        with_fix = (fixed.python, "-m", "gpuguard", "run", "--fix", launcher(fixed, NEW))
        fixed.succeed(*with_fix[:5], "--torch-index", fixed.index, with_fix[5])
        shutil.rmtree(fixed.index)
        fixed.succeed(*with_fix)
        best = best_milliseconds(
            {
                "run": (plain, plain.python, "-m", "gpuguard", "run", launcher(plain, OLD)),
                "run --fix": (fixed, *with_fix),
                "python": (plain, plain.python, plain.folder / "job.py"),
                "python, side stack": (fixed, fixed.python, fixed.folder / "job.py"),
            }
        )
    for more, less in (("run --fix", "run"), ("python, side stack", "python")):
        print(f"{best[more] - best[less]:6.1f} ms  {more} ({best[more]:.0f} ms) over {less} ({best[less]:.0f} ms)")
