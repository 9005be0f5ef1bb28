"""Importing a suspect package in another process.

In this one it might crash the job, start CUDA early, or import the very library that is probing for it. The answer is
kept on disk, so a suspect that turns out to work costs one trial and not one for each job.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gpuguard._machine import programs
from gpuguard._toolchain.private_cache import private_roots

from . import second_opinion
from .second_opinion import CRASHES, IN_TRIAL

TRIAL_SECONDS = 180

_ENTRY_MODULES = {"xformers": "xformers.ops"}  # where importing the package alone proves little
_DECISIVE_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "CUDA_HOME", "CUDA_PATH", "CUDA_VISIBLE_DEVICES")
_NOT_INHERITED = ("GPUGUARD_MODE", "GPUGUARD_FORCE", "GPUGUARD_REPORT", "_GPUGUARD_REPORT")
_LEFT_BY_INSTALLERS = (".dist-info", ".egg-info", ".egg-link", ".pth")
_FIRST_WINDOWS_CRASH = 0xC0000000
_STARTED, _FAILED = "gpuguard trial: torch works", "gpuguard trial: failed with "
_SCRIPT = f"""
import importlib, json, os, sys
sys.path[:] = json.loads(sys.argv[1])
import gpuguard, torch
print({_STARTED!r}, flush=True)
try:
    importlib.import_module(sys.argv[2])
except Exception as error:
    print("\\n" + {_FAILED!r} + json.dumps(f"{{type(error).__name__}}: {{error}}".strip().splitlines()[0]), flush=True)
os._exit(0)
"""


def try_import(name: str, origin: str, suspicion: str) -> str | None:
    """How the import fails. None: it works, or there is no telling."""
    is_python = Path(sys.executable or "").name.lower().startswith("python") and not getattr(sys, "frozen", False)
    if IN_TRIAL in os.environ or not is_python:
        return None
    module, environment = _ENTRY_MODULES.get(name, name), [suspicion, *_environment(origin)]
    failure: str | None = _remembered(environment, lambda: _import_in_child(module))
    if not failure:
        return None
    program = second_opinion.program()
    fails_here = _remembered(program and environment + program, lambda: second_opinion.agrees(module, failure))
    return None if fails_here is False else failure


def _remembered(key: list[object] | None, find_out: Callable[[], Any]) -> Any:
    """An answer of None is not kept."""
    root = next(private_roots(), None) if key else None
    kept = root and root / "imports" / hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]
    with contextlib.suppress(OSError, ValueError):
        if kept and isinstance(answer := json.loads(kept.read_bytes()), str | bool):
            return answer
    answer = find_out()
    if kept and answer is not None:
        with contextlib.suppress(OSError):
            kept.parent.mkdir(exist_ok=True)
            kept.write_text(json.dumps(answer), encoding="ascii")  # half of it is no JSON, and reads as no answer
    return answer


def _import_in_child(module: str) -> str | None:
    """The error, "" if there is none, or None if the trial itself went wrong."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    path = json.dumps([os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)])
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        command = [sys.executable, "-c", _SCRIPT, path, module]
        finished = programs.run(command, TRIAL_SECONDS, {**env, IN_TRIAL: "1"}, cwd=scratch)
        if _STARTED not in finished.output or finished.status is None:
            return None
        if finished.status == 0:
            _, failed, rest = finished.output.rpartition(_FAILED)
            return str(json.loads(rest.splitlines()[0])) if failed else ""
        if -finished.status in (signal.SIGABRT, signal.SIGSEGV) or finished.status >= _FIRST_WINDOWS_CRASH:
            return CRASHES
    return None


def _environment(origin: str) -> list[object]:
    """What decides whether a fresh Python can import the package. The files that a job writes are no part of it."""
    files = dict.fromkeys([origin, __file__, *_installs()])
    times = [(file, os.stat(file).st_mtime_ns) for file in files if os.path.exists(file)]
    settings = [os.environ.get(name) for name in (*_DECISIVE_VARIABLES, "GPUGUARD_DISABLE", "GPUGUARD_PROVIDE")]
    return [sys.executable, times, settings]


def _installs() -> Iterator[str]:
    for folder in (os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)):
        with contextlib.suppress(OSError):
            names = sorted(name for name in os.listdir(folder) if name.endswith(_LEFT_BY_INSTALLERS))
            yield from (os.path.join(folder, name) for name in names)
