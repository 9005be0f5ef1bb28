"""Running a job in a fresh process, on a machine that the test describes."""

import json
import os
import platform
import re
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SIMGPU = ROOT / "tests" / "simgpu" / "simgpu"
NOT_INHERITED = re.compile(r"(CC|CXX|PYTHONDONTWRITEBYTECODE)$|_?GPUGUARD|CUDA_|TRITON_|TORCH|PYTEST_")


@dataclass
class Outcome:
    status: int
    output: str  # stdout and stderr together
    value: object  # what the job returned
    events: list  # from the report files of all its processes
    launches: list  # from the simulator's log

    @property
    def actions(self):
        return {(event["code"], event["action"]) for event in self.events}

    @property
    def is_silent(self):
        return not self.events and "[gpuguard]" not in self.output

    def launched(self, kernel):
        """The successful launches of the Triton or Inductor kernels with this in their name."""
        return [
            entry
            for entry in self.launches
            if (entry["event"], entry["api"], entry["status"]) == ("launch", "driver", 0) and kernel in entry["kernel"]
        ]


@dataclass
class Machine:
    """Jobs on one Machine share its compiler caches, and nothing else."""

    scratch: Path
    gpu: str = ""  # simgpu's presets, separated by spaces
    driver: str = "595.45.04"
    overlays: list = field(default_factory=list)
    env: dict = field(default_factory=dict)
    compiler: bool = True
    protect_memory: bool = False  # the host crashes if it touches card memory
    cublas: bool = False  # cuBLAS and cuDNN work on a card that torch has no code for

    def run(self, job, *arguments, **options):
        """Call "module:function" from tests/jobs. Its arguments and its result travel as JSON."""
        return self.python("-m", "tests.jobs", job, json.dumps(arguments), **options)

    def python(self, *arguments, env=None, check=True, timeout=600):
        if self.gpu and (sys.platform, platform.machine()) != ("linux", "x86_64"):
            pytest.skip("the simulator needs x86-64 Linux")
        log, result = self.scratch / "launches.jsonl", self.scratch / "result.json"
        for stale in (log, result, *self.scratch.glob("report*.json")):
            stale.unlink(missing_ok=True)
        command = [sys.executable, *map(str, arguments)]
        if not self.compiler and self.gpu:  # the simulator itself is built with gcc
            command = ["env", f"PATH={self.scratch}", *command]
        if self.gpu:
            options = [f"--gpu={card}" for card in self.gpu.split()]
            options += ["--protect-memory"] * self.protect_memory + ["--cublas"] * self.cublas
            command = [sys.executable, SIMGPU, *options, "--driver", self.driver, "--log", log, "--", *command]
        done = subprocess.run(
            command,
            env=self.environment(env),
            cwd=self.scratch,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=timeout,
        )
        output = done.stdout.decode(errors="replace")
        assert done.returncode == 0 or not check, f"the job ended with status {done.returncode}:\n{output}"
        reports = [json.loads(path.read_text()) for path in sorted(self.scratch.glob("report*.json"))]
        return Outcome(
            done.returncode,
            output,
            json.loads(result.read_text()) if result.exists() else None,
            [event for report in reports for event in report["events"]],
            [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else [],
        )

    def environment(self, extra=None):
        """A value of None, in `env` or in `extra`, removes the variable."""
        env = {name: value for name, value in os.environ.items() if not NOT_INHERITED.match(name)}
        env |= {
            "PYTHONPATH": os.pathsep.join(map(str, [*self.overlays, ROOT])),
            "SIMGPU_CACHE": ROOT / ".nox" / "simgpu",
            "XDG_CACHE_HOME": self.scratch / "cache",
            "TRITON_CACHE_DIR": self.scratch / "triton",
            "TORCHINDUCTOR_CACHE_DIR": self.scratch / "inductor",
            "TORCHINDUCTOR_COMPILE_THREADS": "1",  # a worker pool would import torch once more
            "OMP_NUM_THREADS": "1",
            "GPUGUARD_REPORT": self.scratch / "report.json",
            "_GPUGUARD_RAISE_OWN_BUGS": "1",
            "JOB_RESULT": self.scratch / "result.json",
        }
        if self.compiler:  # or Inductor first builds a program for each instruction set, and loads it beside torch
            env["TORCHINDUCTOR_VEC_ISA_OK"] = "0"
        elif not self.gpu:
            env["PATH"] = self.scratch
        return {name: str(value) for name, value in (env | self.env | (extra or {})).items() if value is not None}
