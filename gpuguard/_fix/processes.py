"""Which running programs have loaded some files. torch imports much of itself late, so a job needs them to its end."""

import contextlib
import os
import sys
from collections.abc import Collection, Iterator
from pathlib import Path


def users_of(files: Collection[str]) -> str:
    """Those programs in words, or nothing."""
    return ", ".join(_on_windows(files) if sys.platform == "win32" else _in_proc(files))


def _in_proc(files: Collection[str]) -> Iterator[str]:
    """Another user's programs are hidden from all but root."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            lines = os.fsdecode((process / "maps").read_bytes()).splitlines()
            mapped = {line.split(maxsplit=5)[-1] for line in lines}
            if process.name != str(os.getpid()) and any(path in files for path in mapped):
                yield f"{os.fsdecode((process / 'comm').read_bytes()).strip()} (process {process.name})"


def _on_windows(files: Collection[str]) -> Iterator[str]:
    """It refuses to open a loaded library for writing."""
    for path in files:
        if path.lower().endswith((".dll", ".pyd", ".exe")) and os.access(path, os.W_OK):
            try:
                os.close(os.open(path, os.O_WRONLY))
            except PermissionError:
                yield f"a program that has loaded {path}"
                return
