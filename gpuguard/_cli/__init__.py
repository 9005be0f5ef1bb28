"""The `gpuguard` command. Each subcommand is a module with `add_arguments(parser)` and `main(arguments)`."""

import argparse
import errno
import importlib
import io
import os
import sys
from collections.abc import Sequence

from gpuguard import __version__, _lifecycle
from gpuguard._core import report_file

COMMANDS = {
    "run": "run a script, a module or any command under the guard",
    "enable": "turn the guard on in every Python of this environment",
    "disable": "undo enable",
    "doctor": "predict what will work on this machine, and print the fixes",
    "fix": "carry out the doctor's fix, check it, and keep a way back",
    "selftest": "break the toolchain on purpose, and check the guard's results on this card",
    "explain": "name the cause of the errors in a log, or describe a code",
    "report": "merge report files, and show which machines run slow",
}
USAGE_ERROR, INTERRUPTED, CLOSED_PIPE = 2, 130, 141  # the last two as a shell reports SIGINT and SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    report_file.keep_at("")  # GPUGUARD_REPORT names a job's report, which may be the very file that we are to read
    if words[:1] == ["run"]:
        return _dispatch(words)  # the streams, and whatever is raised, are the job's
    if _lifecycle.is_command:
        os.environ.pop("GPUGUARD_REPORT", None)  # for our own children
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path may not fit the console's code page
    try:
        try:
            return _dispatch(words)
        finally:
            if sys.stdout:
                sys.stdout.flush()
    except KeyboardInterrupt:
        return INTERRUPTED
    except OSError as error:
        is_closed = error.errno == errno.EPIPE or (sys.platform == "win32" and error.errno == errno.EINVAL)
        if error.filename or not (is_closed or error.errno == errno.ENOSPC):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits
        if is_closed:
            return CLOSED_PIPE
        print(f"gpuguard: {error.strerror}", file=sys.stderr)
        return 1


def main_of(*words: str) -> int:
    return main(words)


def _dispatch(words: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="gpuguard", description="Diagnose and survive a mismatched GPU toolchain.")
    parser.add_argument("--version", action="version", version=f"gpuguard {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, purpose in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=purpose)
        if words[:1] == [name]:  # a command loads only its own module
            command = importlib.import_module(f"{__name__}.{name}")
            subparser.description = command.__doc__
            command.add_arguments(subparser)
            subparser.set_defaults(main=command.main)
    arguments = parser.parse_args(words)
    if "main" not in arguments:
        parser.error("the command must come first")
    if _lifecycle.setting_errors:
        print(f"gpuguard: {_lifecycle.setting_errors[0]}", file=sys.stderr)
        return USAGE_ERROR
    if getattr(arguments, "python", None) not in (None, sys.executable):
        from . import options

        return options.run_in(arguments.python, words)
    status: int = arguments.main(arguments)
    return status
