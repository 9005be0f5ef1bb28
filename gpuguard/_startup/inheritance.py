"""What `gpuguard run` hands down to the Pythons of a job, and what they do with it."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import FrameType

from .entry import COMMANDS_NEED, DEPENDENCIES, PLACES, find_lent, lent_places

RUN, AT_ONCE = "_GPUGUARD_RUN", "now"  # the hook reads these
ENTRY = os.path.join(os.path.dirname(os.path.abspath(__file__)), "entry.py")

_SITECUSTOMIZE_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "pythonpath")
_LENDER = "_GPUGUARD_LENDER"  # the prefix of the environment whose command was typed
_TICKET = "_GPUGUARD_REPORT_TICKET"  # "<path>|<the report setting that it is for>"
_TICKET_PREFIX = "gpuguard-ticket-"


def variables_for_children() -> dict[str, str]:
    from gpuguard._side_stack import stored
    from gpuguard._side_stack.process import STORE

    inherited = os.environ.get("PYTHONPATH", "")
    # An empty PYTHONPATH has no entries, but an empty entry is the working directory.
    entries = [entry for entry in inherited.split(os.pathsep) if inherited and entry != _SITECUSTOMIZE_FOLDER]
    variables = {RUN: "1", "PYTHONPATH": os.pathsep.join([_SITECUSTOMIZE_FOLDER, *entries]), **lending()}
    return variables | ({STORE: stored.store()} if os.path.isdir(stored.store()) else {})


def order_fixes(torch_index: str | None) -> dict[str, str]:
    """The variables by which each Python of a job has its environment fixed, if that is needed."""
    from gpuguard._side_stack import cards, fixing, stored
    from gpuguard._side_stack.process import FIX, NONE, STORE

    terminal = "" if not os.isatty(2) else "CONOUT$" if sys.platform == "win32" else os.ttyname(2)
    # A later gpuguard may find faults that this one does not.
    surroundings = f"{cards.identity()} {os.path.getmtime(ENTRY)}"
    order = fixing.Order(
        ENTRY, os.urandom(8).hex(), surroundings, NONE if torch_index is None else torch_index, terminal
    )
    return {FIX: str(order), STORE: stored.store(), **lending(COMMANDS_NEED)}


def lending(packages: Sequence[str] = DEPENDENCIES) -> dict[str, str]:
    """The variables by which a Python of another environment finds these packages, and knows whose they are."""
    from importlib.util import find_spec

    specs = filter(None, map(find_spec, packages))
    files = (os.path.dirname(spec.origin) if spec.parent else spec.origin for spec in specs if spec.origin)
    places = dict.fromkeys([*files, *lent_places()])
    return {PLACES: os.pathsep.join(places), _LENDER: os.environ.get(_LENDER, sys.prefix)}


def is_borrowed() -> bool:
    """Whether the `gpuguard` that the user types belongs to another environment."""
    return os.environ.get(_LENDER, sys.prefix) != sys.prefix


def python_calling(kind: str, function: str, *arguments: str, python: str | None = None) -> list[str]:
    """The command that calls `module:function` of this gpuguard in a fresh Python, which need not have it.

    It needs the variables of `lending`. A portable application passes -s, to keep the user's own packages out.
    """
    return [python or sys.executable, *(["-s"] if sys.flags.no_user_site else []), ENTRY, kind, function, *arguments]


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
    if (places := lent_places()) and not sys.flags.ignore_environment:
        sys.meta_path.append(_Lender(places))


class _Lender:
    """The last finder, so the environment's own copy comes first."""

    def __init__(self, places: list[str]) -> None:
        self._places = places

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name not in DEPENDENCIES:
            return None
        frame: FrameType | None = sys._getframe(1)
        is_import = False  # the program's own searches pass through frames of ours too
        while frame and frame.f_code.co_filename.startswith("<frozen importlib"):
            is_import, frame = is_import or frame.f_code.co_name == "_find_and_load", frame.f_back
        is_ours = is_import and frame is not None and str(frame.f_globals.get("__name__")).startswith("gpuguard.")
        return find_lent(name, self._places) if is_ours else None
