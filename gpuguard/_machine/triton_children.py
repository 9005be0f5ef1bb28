"""Running Triton in a child process: for the doctor, which imports none, and for compiles that might abort."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from . import programs
from .children import call_in_child, import_path, scratch_folder
from .triton_questions import Answers

ANSWER_SECONDS = 60
TRIAL_SECONDS = 300

_ABORT = re.compile(r"LLVM ERROR.*|Assertion.*failed.*|UNREACHABLE.*")
_REFUSAL = re.compile(r"'sm_\w+' is not a recognized processor|pass failed: .*")


class TrialCompile(NamedTuple):
    """With neither complaint and no success, the child could not say."""

    has_passed: bool = False
    abort: str = ""  # the last words of a compiler that ended its process
    refusal: str = ""  # a complaint that the process survives


def _run(function: str, triton: Path, scratch: str, seconds: float, *arguments: object) -> programs.Finished:
    path = [entry for entry in import_path() if entry != os.getcwd()]
    if not _is_first_on(path, triton):
        path.insert(0, os.path.abspath(triton.parent))
    variables = {"TRITON_CACHE_DIR": scratch, "TRITON_CACHE_MANAGER": None, "TRITON_INTERPRET": "0"}
    return call_in_child(f"{__package__}.{function}", *arguments, timeout=seconds, variables=variables, path=path)


def _is_first_on(path: list[str], triton: Path) -> bool:
    found = next((folder for entry in path if (folder := Path(entry, "triton")).exists()), None)
    return found is not None and found.samefile(triton)


def ask_in_child(triton: Path, arch: int) -> Answers | None:
    """None also where Triton cannot be imported."""
    with scratch_folder() as scratch:
        finished = _run("triton_questions:print_answers", triton, scratch, ANSWER_SECONDS, arch)
    lines = [line for line in finished.output.splitlines() if line.startswith('{"version"')]
    answers: Answers | None = json.loads(lines[-1]) if lines else None
    return answers


def compile_in_child(triton: Path, arch: int, options: Mapping[str, object], ttir: str | None = None) -> TrialCompile:
    """Lower this kernel to PTX; without one, a reduction and a large product."""
    with scratch_folder() as scratch:
        file = Path(scratch, "kernel.ttir")
        file.write_text(ttir or "", encoding="utf-8")
        finished = _run("triton_trial_child:main", triton, scratch, TRIAL_SECONDS, arch, options, ttir and str(file))
    if finished.timed_out and ttir:  # some passes of Triton 3.2 never end on Volta
        return TrialCompile(abort=finished.output)
    refusal = _REFUSAL.search(finished.output)
    if finished.status in (0, None):
        return TrialCompile(finished.status == 0 and not refusal, refusal=refusal[0] if refusal else "")
    has_raised = finished.status == 1 and re.search(r"pass failed: |Traceback \(most recent", finished.output)
    words = _ABORT.search(finished.output)
    abort = words[0][-200:] if words else "" if has_raised or _was_killed(finished) else f"status {finished.status}"
    return TrialCompile(abort=abort, refusal=refusal[0][:200] if refusal else "")


def _was_killed(finished: programs.Finished) -> bool:
    """By the user or for lack of memory, which says nothing about the compiler."""
    return finished.status in (-2, -9, -15)
