"""Run a script, a module or any command, with the guard on in every Python that descends from it."""

import argparse
import contextlib
import functools
import importlib.util
import os
import sys
from pathlib import Path

from gpuguard import _lifecycle
from gpuguard._core import job
from gpuguard._core.render import printable
from gpuguard._side_stack.process import PACKAGE, STORE
from gpuguard._startup import inheritance, summary, targets
from gpuguard._startup.handover import hand_over
from gpuguard._startup.process_kind import HOOK

from . import options

CANNOT_EXECUTE = 126  # as in a shell


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--fix [--torch-index URL]] (SCRIPT | -m MODULE | COMMAND) [ARGUMENT ...]"
    parser.add_argument(
        "--fix", action="store_true", help="download a side stack for each environment in the job that needs one"
    )
    options.add_torch_index(parser)
    # Everything after the target is the target's own, also `--` and options that look like ours.
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module, and its arguments")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a script or a command, and its arguments")
    parser.set_defaults(usage_error=parser.error)


def main(arguments: argparse.Namespace) -> int:
    words = [*(arguments.module or ()), *arguments.command]
    if words[:1] == ["--"]:
        del words[0]
    if not words:
        arguments.usage_error("name a script or a command, or a module after -m")
    if arguments.fix:
        os.environ.update(inheritance.order_fixes(getattr(arguments, "torch_index", "")))
    elif "torch_index" in arguments:
        arguments.usage_error("--torch-index needs --fix")
    target, *rest = words
    if arguments.module:
        if not _is_module(target):
            arguments.usage_error(f"no module named {target!r}")
        return _run_in_python(target, rest, is_module=True)
    try:
        program = targets.find_program(target)
    except FileNotFoundError:
        arguments.usage_error(f"cannot open {target!r}: no such file or command")
    if program is None:
        return _run_in_python(target, rest, is_module=False)
    if arguments.fix and sys.platform == "win32":
        _fix_portable_pythons(Path(target).parent)
    return _start([*program, *rest], inheritance.issue_report_ticket(_lifecycle.report_setting()))


def _fix_portable_pythons(folder: Path) -> None:
    """An embedded Python ignores PYTHONPATH, so until it has a side stack's start-up file, no job reaches it."""
    import subprocess

    for python in (*folder.glob("python.exe"), *folder.glob("*/python.exe")):
        if any(python.parent.glob("*._pth")) and not (python.parent / "Lib" / "site-packages" / PACKAGE).exists():
            command = [str(python.absolute()), "-s", inheritance.ENTRY, "job", f"{HOOK}:start_side_stack"]
            with contextlib.suppress(OSError):
                subprocess.run(command, stdin=subprocess.DEVNULL, check=False)


def _is_module(name: str) -> bool:
    """The console script, unlike `python -m`, does not have the working directory on its path."""
    sys.path.insert(0, os.getcwd())
    try:
        return bool(name) and not name.startswith(".") and importlib.util.find_spec(name.partition(".")[0]) is not None
    finally:
        del sys.path[0]


def _run_in_python(target: str, arguments: list[str], *, is_module: bool) -> int:
    # Windows' embedded Python ignores PYTHONPATH. A profiler or a debugger that runs us would lose a new process.
    if _lifecycle.is_command and not (sys.flags.ignore_environment or sys.flags.no_site):
        what = ["-m", target] if is_module else ["--", target] if target.startswith("-") and target != "-" else [target]
        python = [sys.executable, *targets.own_interpreter_options()]
        return _start([*python, *what, *arguments], {inheritance.RUN: inheritance.AT_ONCE})
    from gpuguard._startup import in_process

    os.environ.update(inheritance.variables_for_children())
    if STORE in os.environ:
        importlib.import_module(HOOK).start_side_stack()
    _lifecycle.begin_job()
    (in_process.run_module if is_module else in_process.run_script)(target, arguments)
    return 0


def _start(command: list[str], variables: dict[str, str]) -> int:
    env = {**os.environ, **inheritance.variables_for_children(), **variables}
    folder = ""
    with contextlib.suppress(OSError):  # no folder can be written
        folder = env[job.VARIABLE] = job.folder_of(job.new_name())
    try:
        return hand_over(command, env, functools.partial(summary.sum_up, folder))
    except OSError as error:
        reason = error.strerror
        if isinstance(error, FileNotFoundError) and os.path.exists(command[0]):
            reason = "its #! line names an interpreter that does not exist, or ends in a Windows line break"
        print(printable(f"gpuguard run: cannot start {command[0]!r}: {reason}"), file=sys.stderr)
        return CANNOT_EXECUTE
