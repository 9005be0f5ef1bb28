"""What lays a side stack over a Python as it starts. `_fix/aside.py` builds the stack.

This folder also runs without gpuguard, as the package `_gpuguard_side_stack`: `gpuguard fix` copies it into the
environment, and `gpuguard run` lends it. So it imports only the standard library, and little of that. A copy outlives
the release that made it, so the variables and the functions here keep their meaning.
"""

import os
import sys

from .process import CHOICE, NONE, PACKAGE, is_installer


def start() -> None:
    """The entry point of the start-up file. It can be repeated."""
    if os.environ.get(CHOICE) != NONE and not is_installer():
        from . import overlay

        overlay.start()


def in_use() -> str:
    """The side stack of this process in words, or nothing."""
    overlay = sys.modules.get(f"{PACKAGE}.overlay")
    return str(overlay.describe()) if overlay else ""


def hidden() -> list[str]:
    """The environment's distributions that the side stack of this process takes away."""
    overlay = sys.modules.get(f"{PACKAGE}.overlay")
    return list(overlay.hidden()) if overlay else []


def withdraw() -> None:
    """From here on, this process and its children see the environment's own packages."""
    os.environ[CHOICE] = NONE
    if overlay := sys.modules.get(f"{PACKAGE}.overlay"):
        overlay.stop()
