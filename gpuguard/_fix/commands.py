"""Running the package managers: a question in silence, or a change with its progress shown."""

import contextlib
import os
import queue
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from gpuguard._machine import programs
from gpuguard._startup.entry import COMMANDS_NEED
from gpuguard._startup.inheritance import lending, python_calling

from .output import FixError, Output

_QUESTION_SECONDS = 600
_ERROR_LINE = re.compile(r"^\s*(error|cause):|\b(ERROR|\w+Error)\b|\N{MULTIPLICATION SIGN}")
_PIP_PROGRESS = re.compile(r"Progress (\d+) of (\d+)")


@dataclass(frozen=True)
class Command:
    arguments: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=dict)
    folder: Path | None = None

    def ask(self) -> programs.Finished:
        folder = str(self.folder) if self.folder else None
        return programs.run(self.arguments, _QUESTION_SECONDS, {**os.environ, **self.variables}, folder)


def python(*arguments: str) -> list[str]:
    """A portable application's launcher passes -s, to keep the user's own packages out."""
    return [sys.executable, *(["-s"] if sys.flags.no_user_site else []), *arguments]


@dataclass(frozen=True)
class Runner:
    output: Output
    lock: Path  # held for as long as a command runs
    scratch: Path
    record: Path | None = None  # the folder in which to note until when each command ran

    def run(self, title: str, command: Command) -> None:
        self.output.say(title)
        with self.progress() as (progress, say), contextlib.closing(self.lines(title, command)) as lines:
            for line in lines:
                if found := _PIP_PROGRESS.fullmatch(line):
                    progress.update(progress.task_ids[0], completed=int(found[1]), total=int(found[2]) + 1)
                elif line:
                    say(line)

    def lines(self, title: str, command: Command, timeout: float | None = None) -> Generator[str]:
        """Its output as it comes, and then a FixError if it failed. Closing this ends the command."""
        # Downloads go to the environment's disk, since /tmp is often too small, and are gone after any ending.
        variables = {"TMPDIR": str(self.scratch), "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8", "NO_COLOR": "1"}
        supervisor = python_calling("command", f"{__package__}.supervisor:main", str(self.lock), str(self.record or ""))
        child = subprocess.Popen(
            [*supervisor, *command.arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, **lending(COMMANDS_NEED), **variables, **command.variables},
            cwd=command.folder,
        )
        assert child.stdin
        assert child.stdout
        said = ""
        try:
            for line in _lines(child.stdout, timeout):
                said = line if _ERROR_LINE.search(line) else said
                yield line
        finally:
            child.stdin.close()
            child.wait()
        if child.returncode:
            raise FixError(f"{title} failed with status {child.returncode}. {said.strip()}".strip())

    @contextlib.contextmanager
    def progress(self) -> Iterator[tuple[Progress, Callable[[str], None]]]:
        """A bar on a terminal, and the way to print a line above it."""
        console, is_shown = Console(file=self.output.stream), self.output.stream.isatty()

        def say(line: str) -> None:
            if is_shown:
                console.out(f"  {self.output.clean(line)}", highlight=False)
            else:
                self.output.say(f"  {line}")

        columns = (TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
        with Progress(*columns, console=console, transient=True, disable=not is_shown) as progress:
            progress.add_task("working", total=None)
            yield progress, say


def _lines(stream: IO[bytes], timeout: float | None) -> Iterator[str]:
    """Through a thread, since on Windows Ctrl-C does not interrupt a read."""
    arrived: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

    def read() -> None:
        with stream:
            for line in stream:
                arrived.put(line)
        arrived.put(None)

    threading.Thread(target=read, daemon=True).start()
    start = time.monotonic()
    while timeout is None or time.monotonic() - start < timeout:
        try:
            line = arrived.get(timeout=0.1)
        except queue.Empty:
            continue
        if line is None:
            return
        yield programs.decode(line).rstrip().rpartition("\r")[2].expandtabs()
    raise FixError(f"There was no answer within {timeout:g} s.")
