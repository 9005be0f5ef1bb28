"""Letting this machine decide between the causes that fit a message, and name the exact fix."""

from dataclasses import replace

from gpuguard._core.containment import contained
from gpuguard._core.record import Diagnosis

from .catalogue import CAUSES, describe
from .catalogue.entries import Evidence
from .checks.machine_info import MachineInfo
from .checks.toolchain_faults import check_toolchain
from .checks.torch_cuda import check_torch
from .commands import Advice, this_shell
from .logs.matcher import Match

_SITE = "diagnosis"


def with_exact_fix(diagnosis: Diagnosis, here: MachineInfo | None = None) -> Diagnosis:
    """With this machine's own versions and folders, in the place of the catalogue's general words."""
    exact_fix = CAUSES[diagnosis.code].exact_fix
    steps: Advice = ()
    with contained(_SITE, "working out the fix"):  # a fault is still a fault, and still gets its fallback
        steps = exact_fix(here or MachineInfo(), diagnosis.evidence) if exact_fix else ()
    if not steps:
        return diagnosis
    return replace(diagnosis, fix=_described(diagnosis.code, diagnosis.evidence, this_shell().fix(*steps)).fix)


def _described(code: str, evidence: Evidence, fix: str | None = None) -> Diagnosis:
    return describe(code, summary=None, fix=fix, severity=None, **evidence)


def narrow_down(match: Match, here: MachineInfo) -> tuple[list[Diagnosis], bool]:
    """The causes that the machine leaves open, most likely first, and whether it confirms the first."""
    for predicted in _precheck_results(match, here):
        if predicted.code in (*match.codes, *match.pattern.explained_by):
            evidence = {**match.evidence, **predicted.evidence}
            return [with_exact_fix(replace(predicted, severity="error", evidence=evidence), here)], True
    holds = {code: _holds(code, match, here) for code in match.codes}
    confirmed = [code for code in match.codes if holds[code]][:1]
    codes = confirmed or [code for code in match.codes if holds[code] is None]
    if not codes and not match.needs_facts:  # the message is sure, so the facts must be incomplete
        codes = list(match.codes)
    found = [with_exact_fix(_described(code, match.evidence), here) for code in codes]
    return found, bool(confirmed)


def _precheck_results(match: Match, here: MachineInfo) -> list[Diagnosis]:
    checks = {check for code in match.codes for check in CAUSES[code].prechecks}
    with contained(_SITE, "checking this machine"):
        found = check_torch(here) if "torch" in checks and here.torch else []
        return [*found, *filter(None, map(check_toolchain, here.toolchains if "toolchain" in checks else ()))]
    return []


def _holds(code: str, match: Match, here: MachineInfo) -> bool | None:
    confirm = CAUSES[code].confirm
    with contained(_SITE, "confirming a cause"):
        return confirm(here, match.evidence) if confirm else None
    return None
