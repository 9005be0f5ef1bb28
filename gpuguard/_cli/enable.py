"""Turn the guard on in every Python of this environment, until `gpuguard disable`."""

import argparse
import importlib.util
import sys

from gpuguard._core.render import printable
from gpuguard._startup import enabling


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def main(arguments: argparse.Namespace) -> int:
    try:
        path = enabling.enable()
    except (enabling.CannotEnable, OSError) as error:
        print(printable(f"gpuguard enable: {error}. `gpuguard run COMMAND` needs no set-up."), file=sys.stderr)
        return 1
    print(printable(f"The guard is on in every Python of {sys.prefix}, through {path}."))
    print("Restart running programs and Jupyter kernels. `gpuguard disable` turns it off.")
    if importlib.util.find_spec("torch") is None:
        print("This environment has no torch. If your program uses another one, install and enable gpuguard there.")
    return 0
