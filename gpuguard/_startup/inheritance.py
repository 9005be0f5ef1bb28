"""What `gpuguard run` hands down to the Pythons of a job, and what they do with it."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import FrameType

RUN, AT_ONCE = "_GPUGUARD_RUN", "now"  # the hook reads these
DEPENDENCIES = ("packaging", "pynvml")  # all that a guarded job imports; the commands need more

_SITECUSTOMIZE_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "pythonpath")
_DEPENDENCY_FOLDERS = "_GPUGUARD_DEPENDENCIES"
_TICKET = "_GPUGUARD_REPORT_TICKET"  # "<path>|<the report setting that it is for>"
_TICKET_PREFIX = "gpuguard-ticket-"


def variables_for_children() -> dict[str, str]:
    from importlib.util import find_spec

    inherited = os.environ.get("PYTHONPATH", "")
    # An empty PYTHONPATH has no entries, but an empty entry is the working directory.
    entries = [entry for entry in inherited.split(os.pathsep) if inherited and entry != _SITECUSTOMIZE_FOLDER]
    specs = filter(None, map(find_spec, DEPENDENCIES))
    files = (os.path.dirname(spec.origin) if spec.parent else spec.origin for spec in specs if spec.origin)
    return {
        RUN: "1",
        "PYTHONPATH": os.pathsep.join([_SITECUSTOMIZE_FOLDER, *entries]),
        _DEPENDENCY_FOLDERS: os.pathsep.join(dict.fromkeys(map(os.path.dirname, files))),
    }


def issue_report_ticket(setting: str) -> dict[str, str]:
    """Make an empty file. The first guarded Python deletes it, and so wins the report's plain name."""
    import tempfile

    if not setting or os.environ.get(_TICKET, "").partition("|")[2] == setting:
        return {}
    try:
        handle, path = tempfile.mkstemp(prefix=_TICKET_PREFIX)
    except OSError:  # no folder can be written
        return {}
    os.close(handle)
    return {_TICKET: f"{path}|{setting}"}


def is_report_taken(setting: str) -> bool:
    """Whether another Python under the same `gpuguard run`, which need not be an ancestor, has the plain name."""
    path, _, issued_for = os.environ.get(_TICKET, "").partition("|")
    if issued_for != setting or not os.path.basename(path).startswith(_TICKET_PREFIX):
        return False
    try:
        os.unlink(path)
    except OSError:
        return True
    return False


def lend_dependencies() -> None:
    """Let gpuguard, and nothing else, import what it needs in a Python of another environment."""
    if (folders := os.environ.get(_DEPENDENCY_FOLDERS)) and not sys.flags.ignore_environment:
        sys.meta_path.append(_Lender(folders.split(os.pathsep)))


class _Lender:
    """The last finder, so the environment's own copy comes first."""

    def __init__(self, folders: list[str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name not in DEPENDENCIES:
            return None
        frame: FrameType | None = sys._getframe(1)
        is_import = False  # the program's own searches pass through frames of ours too
        while frame and frame.f_code.co_filename.startswith("<frozen importlib"):
            is_import, frame = is_import or frame.f_code.co_name == "_find_and_load", frame.f_back
        is_ours = is_import and frame is not None and str(frame.f_globals.get("__name__")).startswith("gpuguard.")
        return PathFinder.find_spec(name, self._folders) if is_ours else None
