"""Options that several commands take."""

import argparse
import math
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

_QUESTION = "import sys; sys.version_info >= (3, 10) and sys.stdout.write('Python:' + ascii(sys.executable))"
_ANSWER_SECONDS = 60


def add_forms_and_timeout(parser: argparse.ArgumentParser, seconds: float, what_for: str) -> None:
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--markdown", action="store_true", help="print Markdown for a bug report, without user names")
    purpose = f"{what_for} (default: {seconds})"
    parser.add_argument("--timeout", type=_seconds, default=seconds, metavar="SECONDS", help=purpose)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return seconds


def add_torch_index(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--torch-index",
        type=index,
        default=argparse.SUPPRESS,
        metavar="URL",
        help="a mirror of PyTorch's index, as a URL or a folder; `none` uses only the configured index",
    )


def index(text: str) -> str | None:
    """The messages leave the text out, since it may hold a password."""
    text = text.strip().strip('"')
    if text.lower() == "none":
        return None
    if re.fullmatch(r"https?://[^\s/?#]+(/[^\s?#]*)?", text):
        return text
    try:
        folder = Path(text).expanduser()
        if text.startswith("file:"):
            from gpuguard._machine.sources import local_folder

            folder = local_folder(text)
        if text and folder.is_dir():
            return folder.resolve().as_uri()
    except (OSError, ValueError, RuntimeError):
        pass
    raise argparse.ArgumentTypeError("expected `none`, a folder that exists, or an http(s) URL without a query")


def add_python(parser: argparse.ArgumentParser) -> None:
    purpose = "work on another environment, which need not have gpuguard: its Python, or its folder"
    parser.add_argument("--python", type=_python, metavar="PATH", help=purpose)


def _python(text: str) -> str:
    """The interpreter's own name for itself. A link is not followed: it is what makes a virtual environment."""
    import ast

    from gpuguard._machine import programs

    path = Path(os.path.expanduser(text.strip().strip('"')))
    places = [path, *(path / folder / programs.executable("python") for folder in ("bin", "Scripts", ""))]
    found = next(filter(os.path.isfile, places), None) or (programs.on_path(text) if path.name == text else None)
    if found is None:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a Python nor the folder of an environment")
    if (python := os.path.abspath(found)) == sys.executable:
        return python
    answer = programs.run([python, "-I", "-c", _QUESTION], _ANSWER_SECONDS).output
    if not (named := re.search(r"""Python:('.*'|".*")""", answer)):
        raise argparse.ArgumentTypeError(f"{text!r} does not start as Python 3.10 or later")
    return str(ast.literal_eval(named[1]))


def run_in(python: str, words: Sequence[str]) -> int:
    """Hand this command over to another Python, which borrows gpuguard."""
    from gpuguard._startup import inheritance
    from gpuguard._startup.entry import COMMANDS_NEED
    from gpuguard._startup.handover import hand_over

    command = inheritance.python_calling("command", f"{__package__}:main_of", *words, "--python", python, python=python)
    return hand_over(command, {**os.environ, **inheritance.lending(COMMANDS_NEED)})
