"""Merge the report files of a job's ranks and workers, and show which machines run slow."""

import argparse
import glob
import json
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from gpuguard._core.journal import SCHEMA
from gpuguard._core.render import encodable, printable

# Worst first: a machine is in the state of its worst event.
STATES = {"raised": "failed", "fell-back": "slow", "repaired": "repaired", "warned": "warned"}
EVENT_FIELDS = {"code": str, "site": str, "action": str, "count": int}
MAX_REPORT_MIB = 16  # gpuguard writes some kilobytes for each fault


class _Unreadable(Exception):
    pass


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", metavar="FILE", nargs="+", help="files written through GPUGUARD_REPORT")
    parser.add_argument("--json", action="store_true", help="print the merged report as JSON")


def main(arguments: argparse.Namespace) -> int:
    reports, status = [], 0
    for path in dict.fromkeys(Path(os.path.realpath(name)) for name in _expand(arguments.files)):
        try:
            reports.append(_read(path))
        except _Unreadable as reason:  # one lost rank must not hide the others
            print(printable(f"gpuguard report: {path}: {reason}"), file=sys.stderr)
            status = 2
    if reports:
        merged = _merge(reports)
        text = json.dumps(merged, indent=2) if arguments.json else printable("\n".join(_describe(merged)))
        print(encodable(text, sys.stdout))
    return status


def _expand(names: Iterable[str]) -> Iterator[str]:
    for name in names:  # Windows' shells leave wildcards to the program
        yield from [name] if os.path.exists(name) else sorted(glob.glob(name)) or [name]


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read((MAX_REPORT_MIB << 20) + 1)
        if len(content) > MAX_REPORT_MIB << 20:
            raise _Unreadable(f"over {MAX_REPORT_MIB} MiB, which is too large to be a gpuguard report")
        report = json.loads(content)
    except OSError as error:
        raise _Unreadable(error.strerror) from None
    except (ValueError, RecursionError) as error:
        raise _Unreadable(f"not JSON ({error})") from None
    if not isinstance(report, dict) or not isinstance(report.get("events"), list):
        raise _Unreadable("not a gpuguard report: it has no list of events")
    if report.get("schema") != SCHEMA:
        raise _Unreadable(f"its schema is {report.get('schema')!r}, and this gpuguard reads {SCHEMA}")
    for number, event in enumerate(report["events"], 1):
        for name, kind in EVENT_FIELDS.items():
            if not isinstance(event, dict) or not isinstance(event.get(name), kind):
                raise _Unreadable(f"event {number} has no valid {name!r}")
        if event["action"] not in STATES:
            raise _Unreadable(f"event {number} has the unknown action {event['action']!r}")
    return {**report, "file": path.name}


def _merge(reports: list[dict[str, Any]]) -> dict[str, Any]:
    machines: dict[str, list[dict[str, Any]]] = {}
    events: dict[tuple[str, ...], dict[str, Any]] = {}
    for report in sorted(reports, key=lambda report: (len(_name(report)), _name(report))):  # rank 9 before 10
        host = str(report.get("host") or "unknown host")
        machines.setdefault(host, []).append(report)
        for event in report["events"]:
            key = (host, event["code"], event["site"], event["action"], *_variant(event))
            merged = events.setdefault(key, {**event, "host": host, "count": 0, "processes": []})
            merged["count"] += event["count"]
            if _name(report) not in merged["processes"]:
                merged["processes"].append(_name(report))
    summaries = [
        {"host": host, "state": _state(own), "processes": [_name(report) for report in own]}
        for host, own in sorted(machines.items())
    ]
    return {"schema": SCHEMA, "machines": summaries, "events": list(events.values())}


def _variant(event: dict[str, Any]) -> tuple[str, str]:
    """What tells one fault from another with its code. Our own bugs all have the same fix."""
    evidence = event.get("evidence") if event["code"] == "guard-error" else None
    return str(event.get("fix")), str(evidence.get("error")) if isinstance(evidence, dict) else ""


def _name(report: dict[str, Any]) -> str:
    return str(report["file"]) if report.get("rank") is None else f"rank {report['rank']}"


def _state(reports: list[dict[str, Any]]) -> str:
    actions = {event["action"] for report in reports for event in report["events"]}
    return next((state for action, state in STATES.items() if action in actions), "healthy")


def _describe(merged: dict[str, Any]) -> Iterator[str]:
    for machine in merged["machines"]:
        yield f"{machine['host']}: {machine['state']} ({', '.join(dict.fromkeys(machine['processes']))})"
        for event in merged["events"]:
            if event["host"] == machine["host"]:
                where = ", ".join(event["processes"])
                yield f"  {event['code']}: {event['action']} at {event['site']}, count {event['count']}, in {where}"
                if error := _variant(event)[1]:
                    yield f"    error: {error}"
                for number, line in enumerate(str(event.get("fix") or "").splitlines()):
                    yield f"    {'' if number else 'fix:':5}{line}"
