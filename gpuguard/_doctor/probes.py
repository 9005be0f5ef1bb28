"""Running real kernels, each in a child process, because a bad toolchain can abort or hang."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpuguard._core.record import Diagnosis
from gpuguard._diagnosis.api import diagnose
from gpuguard._diagnosis.catalogue import describe
from gpuguard._diagnosis.checks.findings import OUTCOMES, Feature, Outcome
from gpuguard._integrations import drift
from gpuguard._machine import programs
from gpuguard._machine.children import call_in_child, empty_caches, scratch_folder

from .predictions import ROWS
from .progress import showing_progress

PROBES: dict[str, Feature] = {name: feature for feature, row in ROWS.items() for name in row.doctor.probes}
_ACTIONS: dict[str, Outcome] = {"repaired": "repaired", "fell-back": "falls back"}


@dataclass(frozen=True)
class ProbeResult:
    name: str
    feature: Feature
    outcome: Outcome
    detail: str
    diagnosis: Diagnosis | None = None


@dataclass(frozen=True)
class _Ending:
    finished: programs.Finished
    reported: list[dict[str, Any]]  # the events of its report

    @property
    def events(self) -> list[tuple[Outcome, Diagnosis]]:
        """The faults that the guard absorbed."""
        fields = Diagnosis.__dataclass_fields__
        remedied = (event for event in self.reported if event["action"] in _ACTIONS)
        return [(_ACTIONS[each["action"]], Diagnosis(**{key: each[key] for key in fields})) for each in remedied]

    @property
    def last_words(self) -> str:
        lines = [line for line in self.finished.output.splitlines() if line.strip() and not line[0].isspace()]
        said = next((line for line in reversed(lines) if "rror" in line or "ERROR" in line), "".join(lines[-1:]))
        return said[:300] or f"exit status {self.finished.status}"


def run_probes(features: Sequence[Feature], device: str, timeout: float) -> list[ProbeResult]:
    names, results = [name for name, feature in PROBES.items() if feature in features], []
    with showing_progress(len(names), "probes") as progress:
        for number, name in enumerate(names):
            progress(number, name)
            results.append(_probe(name, device, timeout))
    return results


def try_patches(features: Sequence[Feature], timeout: float) -> Iterator[Diagnosis]:
    """Only importing a library shows that a name inside one of its modules has moved."""
    sites = " ".join(ROWS[feature].integration.site for feature in features)
    for event in _run(drift.__name__, "import_targets", sites, timeout, "fallback").reported:
        if event["code"] == "guard-error":
            found = f"{', '.join(event['where'])}: {event['evidence']['error']}"
            yield describe("patch-target-moved", site=event["site"], found=found)


def _probe(name: str, device: str, timeout: float) -> ProbeResult:
    """First as the machine is; if that fails, once more under the guard."""
    feature = PROBES[name]
    module = f"{ROWS[feature].integration.package}.probes"
    bare = _run(module, name, device, timeout, "off")
    if bare.finished.status == 0:
        return ProbeResult(name, feature, "works", f"right values on {device}")
    guarded = None if bare.finished.timed_out else _run(module, name, device, timeout, "fallback")
    if guarded and guarded.finished.status == 0 and guarded.events:
        outcome, diagnosis = max(guarded.events, key=lambda event: OUTCOMES.index(event[0]))
        detail = f"right values under the guard; without it: {bare.last_words}"
        return ProbeResult(name, feature, outcome, detail, replace(diagnosis, severity="error"))
    last = guarded if guarded and guarded.finished.status else bare
    known = diagnose(last.finished.output)
    return ProbeResult(name, feature, "fails", last.last_words, known[0] if known else _unexplained(name, last))


def _unexplained(name: str, run: _Ending) -> Diagnosis:
    fix = "Do not rely on this feature here. Report this output to the library that the probe names."
    if run.finished.timed_out:
        fix = "If the machine is only slow or busy, raise --timeout."
    return Diagnosis("probe-failed", "error", f"The probe {name} failed.", {"output": run.last_words}, fix)


def _run(module: str, function: str, argument: str, timeout: float, mode: str) -> _Ending:
    with scratch_folder() as scratch:
        report = Path(scratch, "report.json")
        variables = {"GPUGUARD_REPORT": str(report), **empty_caches(Path(scratch))}
        finished = call_in_child(f"{module}:{function}", argument, timeout=timeout, mode=mode, variables=variables)
        return _Ending(finished, json.loads(report.read_text())["events"] if report.exists() else [])
