"""The doctor's findings, for a program or a bug report."""

import contextlib
import getpass
import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict

from gpuguard import __version__
from gpuguard._core.journal import SCHEMA
from gpuguard._core.record import as_json
from gpuguard._core.render import printable, render

from .report import DoctorReport

_MARKUP = re.compile(r"[\\`*_\[\]<>|~&#$@!]")
# A Windows profile's name may hold spaces, and ends at the next backslash.
_HOME_FOLDER = re.compile(
    r"(?i)(?<=[\\/]users[\\/])[^\\/\n]+(?=[\\/])|(?:(?<=/home/)|(?<=[\\/]users[\\/]))[^\\/\s,;'\"]+"
)


def as_json_text(result: DoctorReport) -> str:
    probes = [{"name": p.name, "feature": p.feature, "outcome": p.outcome, "detail": p.detail} for p in result.probes]
    document = {
        "schema": SCHEMA,
        "gpuguard": __version__,
        "facts": result.facts,
        "features": {feature: asdict(prediction) for feature, prediction in result.predictions.items()},
        "probes": probes,
        "diagnoses": list(map(as_json, result.diagnoses)),
    }
    return json.dumps(document, indent=2)


def as_markdown(result: DoctorReport) -> str:
    predictions = ((feature, prediction.outcome, prediction.why) for feature, prediction in result.predictions.items())
    parts = [
        f"### gpuguard doctor {__version__}",
        markdown_table(("Machine", ""), result.facts.items()),
        markdown_table(("Feature", "With gpuguard", "Why"), predictions),
    ]
    if result.probes:
        parts.append(markdown_table(("Probe", "Result", ""), ((p.name, p.outcome, p.detail) for p in result.probes)))
    if result.diagnoses:
        text = without_user_names("\n\n".join(map(render, result.diagnoses)))
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
        parts.append(f"{fence}text\n{text}\n{fence}")
    return "\n\n".join(parts)


def markdown_table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def cell(text: str) -> str:
        return _MARKUP.sub(r"\\\g<0>", printable(without_user_names(text)).replace("\n", " "))

    lines = [heading, ["---"] * len(heading), *([cell(text) for text in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def without_user_names(text: str) -> str:
    """Replace this user's name wherever it is part of a path, and the name of any home folder."""
    names = {os.path.basename(os.path.expanduser("~")), *(os.environ.get(name, "") for name in ("USER", "USERNAME"))}
    with contextlib.suppress(OSError, KeyError, ImportError):
        names.add(getpass.getuser())
    for name in sorted(filter(None, names), key=len, reverse=True):
        text = re.sub(rf"(?i)(?<=[\\/_.-]){re.escape(name)}(?![^\W_])", "USER", text)
    return _HOME_FOLDER.sub("USER", text)
