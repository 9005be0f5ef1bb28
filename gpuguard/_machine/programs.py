"""Finding and running other programs, safely."""

import contextlib
import functools
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

CONSOLE_ENCODING = "oem" if sys.platform == "win32" else "utf-8"  # that of cmd and MSVC


@dataclass(frozen=True)
class Finished:
    status: int | None  # None: it did not start, or ran out of time
    output: str
    timed_out: bool = False


def executable(name: str) -> str:
    return f"{name}.exe" if sys.platform == "win32" else name


def on_path(name: str) -> Path | None:
    """Like shutil.which, which on Windows, or with an empty PATH entry, would also look in the working directory."""
    folders = (Path(entry.strip('"')) for entry in os.environ.get("PATH", "").split(os.pathsep))
    candidates = (folder / executable(name) for folder in folders if folder.is_absolute())
    return next((path for path in candidates if os.path.isfile(path) and os.access(path, os.X_OK)), None)


def decode(output: bytes, encoding: str = "utf-8") -> str:
    return output.decode(encoding, "replace")


def run(
    command: Sequence[str | Path],
    timeout: float,
    env: Mapping[str, str] | None = None,
    cwd: str | None = None,
    encoding: str = "utf-8",
) -> Finished:
    """Run a program with no console window and no input, and return all that it printed."""
    with started(command, env, cwd, encoding) as finish:
        return finish(timeout)


@contextlib.contextmanager
def started(
    command: Sequence[str | Path], env: Mapping[str, str] | None = None, cwd: str | None = None, encoding: str = "utf-8"
) -> Iterator[Callable[[float], Finished]]:
    """`run`, beside the caller's own work. It yields the function that waits, and the program ends with the block."""
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=env,
            cwd=cwd,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    except OSError as error:
        failure = Finished(None, str(error))
    else:
        with process:
            try:
                yield functools.partial(_finish, process, encoding)
            finally:
                process.kill()
        return
    yield lambda timeout: failure


def _finish(process: subprocess.Popen[bytes], encoding: str, timeout: float) -> Finished:
    try:
        output, _ = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        return Finished(None, f"no answer within {timeout:g} s", timed_out=True)
    return Finished(process.returncode, decode(output, encoding))
