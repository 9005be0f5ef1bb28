"""Run a script or a module as Python would, with the guard on."""

from __future__ import annotations

import argparse
import importlib.util
import os
import runpy
import sys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (SCRIPT | -m MODULE) [ARGUMENT ...]"
    # Everything after the target is the target's own, also `--` and options that look like ours.
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module, and its arguments")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script, and its arguments")
    parser.set_defaults(usage_error=parser.error)


def main(arguments: argparse.Namespace) -> int:
    command = [*(arguments.module or ()), *arguments.script]
    if not command:
        arguments.usage_error("name a script, or a module after -m")
    target = command[0]
    if not arguments.module and not os.path.exists(target):
        arguments.usage_error(f"cannot open {target!r}: no such file")
    sys.argv = command
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if arguments.module else os.path.dirname(os.path.realpath(target))
    if arguments.module:
        if target.startswith(".") or importlib.util.find_spec(target.partition(".")[0]) is None:
            arguments.usage_error(f"no module named {target!r}")
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(target, run_name="__main__")
    return 0
