"""The one way to call a function of gpuguard in a fresh Python, for work that may abort, hang or start CUDA."""

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpuguard._startup.inheritance import python_calling

from . import programs

# A child's own settings take the place of the job's.
_SETTINGS = ("GPUGUARD_MODE", "GPUGUARD_DISABLE", "GPUGUARD_FORCE", "GPUGUARD_PROVIDE", "GPUGUARD_REPORT")


def child_variables(mode: str = "off") -> dict[str, str]:
    return {**dict.fromkeys(_SETTINGS, ""), "GPUGUARD_MODE": mode}


def empty_caches(folder: Path) -> dict[str, str]:
    """A cached kernel would hide a broken compiler. The names are short, for Windows' limit on paths."""
    caches = {"TRITON_CACHE_DIR": str(folder / "t"), "TORCHINDUCTOR_CACHE_DIR": str(folder / "i")}
    return {**caches, "TORCHINDUCTOR_COMPILE_THREADS": "1"}  # a pool takes longer to start than a kernel to compile


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="gg", ignore_cleanup_errors=True)


def import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def call_in_child(
    function: str,
    *arguments: object,
    timeout: float,
    mode: str = "off",
    variables: Mapping[str, str | None] | None = None,
    path: Sequence[str] | None = None,
) -> programs.Finished:
    """Call "module:function" with JSON arguments, on our `sys.path`, and return all that the child printed.

    A variable that is None is removed. However this ends, the child and all that it started have ended too.
    """
    if getattr(sys, "frozen", False) or "python" not in Path(sys.executable or "").name.lower():
        return programs.Finished(None, "this program has no Python to start")
    wanted = {**os.environ, **child_variables(mode), **(variables or {})}
    orders = json.dumps([path or import_path(), function, arguments])
    try:
        with scratch_folder() as scratch, open(Path(scratch, "log"), "w+b") as output:
            child = subprocess.Popen(
                python_calling("job", f"{__name__}:serve", orders),
                stdin=subprocess.PIPE,  # the child watches it, in case we are killed
                stdout=output,
                stderr=subprocess.STDOUT,
                env={name: value for name, value in wanted.items() if value is not None},
                cwd=scratch,
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
            if (status := _wait(child, timeout)) is None:
                return programs.Finished(None, f"no answer within {timeout:g} s", timed_out=True)
            output.seek(0)
            return programs.Finished(status, programs.decode(output.read()))
    except OSError as error:
        return programs.Finished(None, str(error))


def _wait(child: subprocess.Popen[bytes], timeout: float) -> int | None:
    deadline = time.monotonic() + timeout
    with child:
        try:
            while child.poll() is None and time.monotonic() < deadline:
                time.sleep(0.01)  # on Windows, Ctrl-C does not interrupt a wait for a process
            return child.returncode
        finally:
            _kill_tree(child)


def _kill_tree(child: subprocess.Popen[bytes]) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
    elif child.poll() is None:
        taskkill = Path(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32", "taskkill.exe")
        programs.run([taskkill, "/F", "/T", "/PID", str(child.pid)], timeout=30)
        child.kill()


def serve(orders: str) -> None:
    """The child's side."""
    sys.path[:], function, arguments = json.loads(orders)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    module, name = function.split(":")
    getattr(importlib.import_module(module), name)(*arguments)


def _end_with_parent() -> None:
    if sys.platform != "win32":  # there, a pending read of the pipe would block the loading of DLLs
        os.read(0, 1)
        os.killpg(os.getpid(), signal.SIGKILL)
