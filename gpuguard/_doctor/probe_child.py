"""The process of one probe."""

from __future__ import annotations

import importlib
import json
import os
import signal
import sys
import threading


def main(path: str, module: str, name: str, device: str) -> None:
    sys.path[:] = json.loads(path)  # it must find the packages that the doctor found, although it works elsewhere
    if sys.platform != "win32":  # there, a pending read of the pipe would block the loading of DLLs
        threading.Thread(target=_end_with_parent, daemon=True).start()
    getattr(importlib.import_module(module), name)(device)


def _end_with_parent() -> None:
    if sys.platform != "win32":
        os.read(0, 1)
        os.killpg(os.getpid(), signal.SIGKILL)
