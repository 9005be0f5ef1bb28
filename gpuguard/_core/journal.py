"""The journal: each fault is said once, counted, and kept for the report."""

import contextlib
import logging
import os
import sys
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from . import job, report_file
from .process import host_name, rank
from .record import Diagnosis, as_json
from .render import encodable, printable, render
from .state import ForkSafeLock, on_reset

Action = Literal["repaired", "fell-back", "raised", "warned"]

SCHEMA = 1
MAX_PLACES = 20  # a job may generate kernels without end; the journal must not grow with them
MAX_VARIANTS = 10  # of one code at one site; further ones are counted with the last

logger = logging.getLogger("gpuguard")


@dataclass
class Event:
    diagnosis: Diagnosis
    detail: str
    count: int = 0
    places: list[str] = field(default_factory=list)
    is_forgotten: bool = False  # until then, a hot path that keeps the event may just add to its count


class _Key(NamedTuple):
    code: str
    site: str
    action: Action
    scope: str | None


_lock = ForkSafeLock()
_events: dict[_Key, dict[tuple[str, ...], Event]] = {}  # each by what tells it from other faults with that code
_said: set[tuple[str, ...]] = set()


def record(
    diagnosis: Diagnosis,
    site: str,
    action: Action,
    where: str,
    detail: str,
    scope: str | None,
    *,
    is_said: bool = False,
) -> Event:
    """`is_said`: the caller shows the diagnosis itself."""
    advice: tuple[str, ...] = (diagnosis.fix,)
    if diagnosis.code == "guard-error":  # all our bugs have the same fix
        advice = (diagnosis.evidence.get("error", ""), diagnosis.evidence.get("at", ""))
    variant = (diagnosis.summary, *advice)
    with _lock:
        variants = _events.setdefault(_Key(diagnosis.code, site, action, scope), {})
        if variant not in variants and len(variants) < MAX_VARIANTS:
            variants[variant] = Event(diagnosis, detail)
        event = variants.get(variant) or next(reversed(variants.values()))
        event.count += 1
        if where and where not in event.places and len(event.places) < MAX_PLACES:
            event.places.append(where)
        if event.count > 1:
            return event
        # One error can pass several guards.
        saying = (diagnosis.code, "" if action == "raised" else site, action, *advice)
        is_news = saying not in _said
        _said.add(saying)
    # Outside the lock: a logging handler may take locks of its own, or call back into guarded code.
    if is_news:
        place = ", ".join(filter(None, (where, scope and f"in {scope}", rank() and f"on rank {rank()}")))
        keep_for_summary(diagnosis, action, place, detail, is_shown=logger.isEnabledFor(logging.WARNING))
        if not is_said:
            say(_message(diagnosis, place, detail))
    report_file.write(report)
    return event


def _message(diagnosis: Diagnosis, place: str, detail: str) -> str:
    """A fix is given once, for all the sites and processes of a job. A notebook's cell must be readable alone."""
    has_own_evidence = not diagnosis.fix or diagnosis.code == "guard-error"
    if has_own_evidence or _is_a_notebook() or job.is_first_to_say(f"{diagnosis.code} {diagnosis.fix}"):
        return render(diagnosis, where=place, action=detail)
    what = ": ".join(filter(None, (place, detail.partition("\n")[0].rstrip("."))))
    return printable(f"[gpuguard] {diagnosis.code}: {diagnosis.summary} Also {what or 'here'}. The fix is the same.")


def keep_for_summary(diagnosis: Diagnosis, action: Action, place: str, detail: str, *, is_shown: bool) -> None:
    if diagnosis.fix:
        line, message = f"{diagnosis.code}: {diagnosis.summary}", render(diagnosis, where=place, action=detail)
        job.post(job.Finding(diagnosis.code, action, line, message, job.stream() if is_shown else ""))


def say(message: str) -> None:
    """Log a message that any console can show. Unconfigured logging prints warnings to stderr."""
    bars = getattr(getattr(sys.modules.get("tqdm.std"), "tqdm", None), "_instances", ())
    if bars and logger.isEnabledFor(logging.WARNING):  # a progress bar leaves its line open
        with contextlib.suppress(OSError, ValueError, AttributeError):
            sys.stderr.write("\n")
    logger.warning("%s", encodable(message, sys.stderr))
    if _is_a_notebook() and logger.isEnabledFor(logging.WARNING):
        streams = [getattr(each, "stream", None) for each in (*logger.handlers, *logging.root.handlers)]
        if streams and sys.stderr not in streams and sys.stdout not in streams:  # they lead to a file, or the server
            print(message, file=sys.stderr)


def _is_a_notebook() -> bool:
    return type(sys.stderr).__module__.startswith("ipykernel.")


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
            for (_, site, action, scope), variants in _events.items()
            for event in variants.values()
        ]
    return {"schema": SCHEMA, "host": host_name(), "pid": os.getpid(), "rank": rank(), "events": events}


def clear() -> None:
    with _lock:
        _forget_events()
        _said.clear()
    job.forget()


def _forget_events() -> None:
    for variants in _events.values():
        for event in variants.values():
            event.is_forgotten = True
    _events.clear()


on_reset(clear)
if sys.platform != "win32":  # a child counts only its own events, but does not repeat what its parent has said
    os.register_at_fork(after_in_child=_forget_events)
