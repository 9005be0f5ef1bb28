"""From the facts to all their faults, and from those to what each way of using the GPU will do."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, get_args

from gpuguard._core import policy
from gpuguard._core.containment import contained, log_own_bug
from gpuguard._core.integration import Integration
from gpuguard._core.record import Severity
from gpuguard._core.state import delaying_forks
from gpuguard._diagnosis.catalogue import describe
from gpuguard._diagnosis.checks.findings import OUTCOMES, Doctor, Feature, Finding, Outcome
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._diagnosis.checks.one_plan import under_one_plan
from gpuguard._integrations import INTEGRATIONS
from gpuguard._integrations.drift import moved_targets

_REMEDIES: dict[Outcome, policy.Remedy] = {"repaired": "repair", "falls back": "fallback"}
_CRASHED = "A check of the doctor's crashed."


class Row(NamedTuple):
    integration: Integration
    doctor: Doctor


PARTS = [Row(each, each.load(each.doctor)) for each in INTEGRATIONS if each.doctor]
# Several integrations may add their checks to one row. The first has its probes, and says whether it is absent.
ROWS: dict[Feature, Row] = {}
for _part in PARTS:
    ROWS.setdefault(_part.doctor.feature, _part)


@dataclass(frozen=True)
class Prediction:
    outcome: Outcome | Literal["absent"]
    why: str = ""
    code: str | None = None


def read_machine_and_packages() -> MachineInfo:
    """A reader that crashes leaves its entry out, and the checks that need it then make their feature unknown."""
    with delaying_forks():
        machine, packages = MachineInfo().read_now(), {}
        for integration, doctor in PARTS:
            if doctor.read:
                with contained("doctor", f"reading {doctor.feature}"):
                    packages[integration.package.rpartition(".")[2]] = doctor.read(machine)
    return machine.but(packages=packages)


def find_faults(machine: MachineInfo) -> list[Finding]:
    """The gravest first."""
    findings: list[Finding] = []
    for _, doctor in PARTS:
        for check in doctor.checks:
            try:
                for finding in check(machine):  # one by one, to keep those that come before a crash
                    if finding not in findings:
                        findings.append(finding)
            except Exception as error:
                findings.append(Finding(log_own_bug(error, "doctor", check.__name__), {doctor.feature: "unknown"}))
    with contained("doctor", "looking for moved modules"):
        findings += [
            Finding(describe("patch-target-moved", site=integration.site, found=text))
            for integration in INTEGRATIONS
            for text in moved_targets(integration)
        ]
    findings.sort(key=lambda finding: get_args(Severity).index(finding.diagnosis.severity))
    with contained("doctor", "planning the fixes"):
        diagnoses = under_one_plan([finding.diagnosis for finding in findings], machine.shell)
        return [replace(each, diagnosis=new) for each, new in zip(findings, diagnoses, strict=True)]
    return findings


def predict_outcomes(
    machine: MachineInfo, findings: Sequence[Finding], settings: policy.Settings
) -> dict[Feature, Prediction]:
    predictions = {feature: _predict(row, machine, findings, settings) for feature, row in ROWS.items()}
    crash = next((finding.diagnosis for finding in findings if "unknown" in finding.outcomes.values()), None)
    if crash is None:
        return predictions
    # A check of one row also finds faults of the others, as that of the cards does, so none is known to work.
    unknown = Prediction("unknown", _CRASHED, crash.code)
    return {name: unknown if each.outcome in ("works", "unknown") else each for name, each in predictions.items()}


def _predict(row: Row, machine: MachineInfo, findings: Sequence[Finding], settings: policy.Settings) -> Prediction:
    doctor = row.doctor
    outcomes = [
        (outcome, finding.diagnosis) for finding in findings if (outcome := finding.outcome_for(doctor.feature))
    ]
    if all(outcome != "unknown" for outcome, _ in outcomes) and doctor.is_absent(machine, findings):
        return Prediction("absent", "not installed")
    if not outcomes:
        if machine.has_usable_gpu:
            return Prediction("works")
        if doctor.needs_gpu:
            return Prediction("absent", "needs an NVIDIA card")
        return Prediction("works", "without an NVIDIA card")
    outcome, diagnosis = max(outcomes, key=lambda pair: OUTCOMES.index(pair[0]))
    why, code = diagnosis.summary, diagnosis.code
    if outcome in _REMEDIES:
        if row.integration.site in settings.disabled:
            return Prediction("fails", f"{why} GPUGUARD_DISABLE turns its guard off.", code)
        if not policy.allows(_REMEDIES[outcome], settings.mode):
            return Prediction("fails", f"{why} GPUGUARD_MODE={settings.mode} allows no way round.", code)
    return Prediction(outcome, why, code)
