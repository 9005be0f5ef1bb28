"""From matches to the list that the user sees: each cause once, the most likely first."""

import sys
from collections.abc import Iterable
from dataclasses import replace

from gpuguard._core.record import Diagnosis
from gpuguard._diagnosis.catalogue import CAUSES, general_fix
from gpuguard._diagnosis.catalogue.applications import with_switch
from gpuguard._diagnosis.catalogue.entries import Weight
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._diagnosis.commands import Shell
from gpuguard._diagnosis.narrowing import narrow_down

from .matcher import Match


def rank(matches: list[Match]) -> list[Diagnosis]:
    """By the text alone. It may come from another machine, so the fixes are for its system and for any Python."""
    return _merge((match, [_for_any_machine(code, match) for code in match.codes]) for match in matches)


def rank_here(matches: list[Match]) -> list[Diagnosis]:
    """For a failure on this machine."""
    here = MachineInfo()
    return _merge((match, narrow_down(match, here)[0]) for match in matches)


def _for_any_machine(code: str, match: Match) -> Diagnosis:
    is_windows = match.system == "windows" if match.system else sys.platform == "win32"
    cause, evidence = CAUSES[code], dict(match.evidence)
    fix = general_fix(cause, Shell("cmd" if is_windows else "posix"), evidence)
    return Diagnosis(code, cause.severity, cause.summary, evidence, with_switch(fix, cause, evidence))


def _merge(failures: Iterable[tuple[Match, list[Diagnosis]]]) -> list[Diagnosis]:
    merged: dict[str, Diagnosis] = {}
    for match, candidates in failures:
        for diagnosis in candidates:
            if match.weight > Weight.FAILURE and diagnosis.severity == "error":
                diagnosis = replace(diagnosis, severity="warning")
            if len(candidates) > 1:
                diagnosis = _as_one_of(diagnosis, candidates)
            if len(candidates) == 1 or diagnosis.code not in merged:
                merged[diagnosis.code] = diagnosis
    return list(merged.values())


def _as_one_of(diagnosis: Diagnosis, candidates: list[Diagnosis]) -> Diagnosis:
    number = [candidate.code for candidate in candidates].index(diagnosis.code) + 1
    doubt = f"Possible cause {number} of {len(candidates)}; it is this one if {CAUSES[diagnosis.code].check}."
    return replace(diagnosis, summary=f"{diagnosis.summary} {doubt}")
