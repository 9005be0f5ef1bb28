"""Undo `gpuguard enable`. `import gpuguard` and `gpuguard run` still turn the guard on."""

import argparse
import sys

from gpuguard._core.render import printable
from gpuguard._startup import enabling


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def main(arguments: argparse.Namespace) -> int:
    try:
        removed = enabling.disable()
    except OSError as error:
        print(printable(f"gpuguard disable: {error}"), file=sys.stderr)
        return 1
    for path in removed:
        print(printable(f"Removed {path}. Programs that are running keep their guard."))
    if shared := enabling.enabling_files():
        reason = f"{shared[0]} belongs to the Python that this environment was made from; disable gpuguard there"
        print(printable(f"gpuguard disable: the guard stays on, because {reason}"), file=sys.stderr)
        return 1
    if not removed:
        print(printable(f"The guard was not enabled in {sys.prefix}."))
    return 0
