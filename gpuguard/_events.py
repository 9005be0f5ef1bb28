"""The journal: each fault is said once, counted, and kept for the report."""

from __future__ import annotations

import logging
import os
import sys
import threading
from dataclasses import dataclass, field
from typing import Any, Literal

from . import _report_file
from ._diagnosis.record import Diagnosis, as_json
from ._diagnosis.render import render
from ._machine.process import host_name, rank

Action = Literal["repaired", "fell-back", "raised", "warned"]

SCHEMA = 1
MOST_PLACES = 20  # a job may generate kernels without end; the journal must not grow with them

logger = logging.getLogger("gpuguard")


@dataclass
class _Event:
    diagnosis: Diagnosis
    detail: str
    count: int = 0
    places: list[str] = field(default_factory=list)


_lock = threading.RLock()
_events: dict[tuple[str, str, Action, str | None], _Event] = {}
_said: set[tuple[str, str, Action]] = set()


def record(diagnosis: Diagnosis, site: str, action: Action, where: str, detail: str, scope: str | None) -> None:
    key = (diagnosis.code, site, action, scope)
    with _lock:
        event = _events.get(key) or _events.setdefault(key, _Event(diagnosis, detail))
        event.count += 1
        if where and where not in event.places and len(event.places) < MOST_PLACES:
            event.places.append(where)
        if event.count > 1:
            return
        saying = (diagnosis.code, "" if action == "raised" else site, action)  # one error can pass several guards
        is_news = saying not in _said
        _said.add(saying)
    # Outside the lock: a logging handler may take locks of its own, or call back into guarded code.
    if is_news:
        place = ", ".join(filter(None, (where, scope and f"in {scope}", rank() and f"on rank {rank()}")))
        say(render(diagnosis, where=place, action=detail))
    _report_file.write(report)


def say(message: str) -> None:
    """Log a message that any console can show. Unconfigured logging prints warnings to stderr."""
    encoding = getattr(sys.stderr, "encoding", None) or "ascii"
    logger.warning("%s", message.encode(encoding, "backslashreplace").decode(encoding))


def report() -> dict[str, Any]:
    """Return what has happened so far in this process, in the form of the report file."""
    with _lock:
        events = [
            {
                **as_json(event.diagnosis),
                "site": site,
                "action": action,
                "count": event.count,
                "scope": scope,
                "where": list(event.places),
                "detail": event.detail,
            }
            for (_, site, action, scope), event in _events.items()
        ]
    return {"schema": SCHEMA, "host": host_name(), "pid": os.getpid(), "rank": rank(), "events": events}


def clear() -> None:
    with _lock:
        _events.clear()
        _said.clear()


def _start_afresh_in_child() -> None:
    """A child counts only its own events, but does not repeat what its parent has said."""
    global _lock
    _lock = threading.RLock()
    _events.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_start_afresh_in_child)
