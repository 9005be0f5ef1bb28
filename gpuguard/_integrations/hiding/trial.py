"""Importing a suspect package in another process.

In this one it might crash the job, start CUDA early, or import the very library that is looking for it. The answer is
kept on disk, so a suspect that turns out to work costs one trial and not one for each job.
"""

import contextlib
import hashlib
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gpuguard._machine.children import call_in_child, import_path
from gpuguard._packages import profile_of
from gpuguard._toolchain.private_cache import private_roots

from . import second_opinion
from .second_opinion import CRASHES, IN_TRIAL

TRIAL_SECONDS = 180

_DECISIVE_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "CUDA_HOME", "CUDA_PATH", "CUDA_VISIBLE_DEVICES")
_KEPT_SETTINGS = ("GPUGUARD_DISABLE", "GPUGUARD_PROVIDE")
_LEFT_BY_INSTALLERS = (".dist-info", ".egg-info", ".egg-link", ".pth")
_FIRST_WINDOWS_CRASH = 0xC0000000
_STARTED, _ANSWER = "gpuguard trial: torch works", "gpuguard trial: the error is "


def try_import(name: str, origin: Path, suspicion: str) -> str | None:
    """How the import fails. None: it works, or there is no telling."""
    if IN_TRIAL in os.environ:
        return None
    module, environment = profile_of(name).entry or name, [suspicion, *_environment(origin)]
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
    variables = {IN_TRIAL: "1", **{name: os.environ.get(name) for name in _KEPT_SETTINGS}}
    finished = call_in_child(f"{__name__}:print_failure", module, timeout=TRIAL_SECONDS, mode="", variables=variables)
    if _STARTED not in finished.output or finished.status is None:
        return None
    if finished.status == 0:
        _, answered, rest = finished.output.rpartition(_ANSWER)
        return str(json.loads(rest.splitlines()[0])) if answered else ""
    has_crashed = -finished.status in (signal.SIGABRT, signal.SIGSEGV) or finished.status >= _FIRST_WINDOWS_CRASH
    return CRASHES if has_crashed else None


def print_failure(module: str) -> None:
    """The child's side."""
    import torch  # noqa: F401

    print(_STARTED, flush=True)
    print(f"\n{_ANSWER}{json.dumps(second_opinion.failure_of(module))}", flush=True)
    os._exit(0)


def _environment(origin: Path) -> list[object]:
    """What decides whether a fresh Python can import the package. The files that a job writes are no part of it."""
    files = dict.fromkeys([str(origin), __file__, *_installs()])
    times = [(file, os.stat(file).st_mtime_ns) for file in files if os.path.exists(file)]
    settings = [os.environ.get(name) for name in (*_DECISIVE_VARIABLES, *_KEPT_SETTINGS)]
    return [sys.executable, times, settings]


def _installs() -> Iterator[str]:
    for folder in import_path():
        with contextlib.suppress(OSError):
            names = sorted(name for name in os.listdir(folder) if name.endswith(_LEFT_BY_INSTALLERS))
            yield from (os.path.join(folder, name) for name in names)
