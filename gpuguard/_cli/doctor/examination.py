"""All that the doctor has to say, before it is given a form."""

from __future__ import annotations

import platform
from collections.abc import Sequence
from dataclasses import dataclass

from ... import _policy
from ..._diagnosis.checks.findings import FEATURES, Feature, Finding
from ..._diagnosis.checks.outlook import Verdict, find_faults, judge
from ..._diagnosis.checks.survey import Survey, read_survey
from ..._diagnosis.record import Diagnosis
from ..._machine.host import Compiler
from .probes import ProbeResult, run_probes


@dataclass(frozen=True)
class Examination:
    facts: dict[str, str]
    verdicts: dict[Feature, Verdict]
    diagnoses: list[Diagnosis]
    probes: Sequence[ProbeResult] = ()

    @property
    def will_fail(self) -> bool:
        return any(diagnosis.severity == "error" for diagnosis in self.diagnoses)


def examine(probed: Sequence[Feature] | None, timeout: float) -> Examination:
    """`probed` is None for no probes, and empty for all."""
    survey = read_survey()
    findings = find_faults(survey)
    probes: list[ProbeResult] = []
    if probed is not None and survey.torch:
        foreseen = judge(survey, findings, _policy.settings)
        present = [feature for feature in probed or FEATURES if foreseen[feature].outcome != "absent"]
        probes = run_probes(present, "cuda" if survey.cards and not survey.torch.other_gpu else "cpu", timeout)
    return conclude(survey, findings, probes)


def conclude(survey: Survey, findings: Sequence[Finding], probes: Sequence[ProbeResult] = ()) -> Examination:
    seen = [Finding(probe.diagnosis, {probe.feature: probe.outcome}) for probe in probes if probe.diagnosis]
    foreseen = [finding.diagnosis for finding in findings]
    errors = [diagnosis for diagnosis in foreseen if diagnosis.severity == "error"]
    for finding in seen:
        if all(finding.diagnosis.code != error.code for error in errors):
            errors.append(finding.diagnosis)
    diagnoses = errors + [diagnosis for diagnosis in foreseen if diagnosis.severity != "error"]
    return Examination(_facts(survey), judge(survey, [*findings, *seen], _policy.settings), diagnoses, probes)


def _facts(survey: Survey) -> dict[str, str]:
    gpus, host = survey.gpus, survey.host
    cards = {f"GPU {card.index}": f"{card}{'' if card in survey.cards else ', hidden'}" for card in gpus.cards}
    assemblers = {f"CUDA {each.ptxas.cuda}, {each.ptxas.path}": None for each in survey.assemblies if each.ptxas}
    tritons = ", ".join(name for name in survey.triton.distributions if name != "triton")
    return {
        **(cards or {"GPU": "none found"}),
        "driver": f"{gpus.driver.version}, up to CUDA {gpus.driver.cuda}" if gpus.driver else f"none ({gpus.problem})",
        "Python": f"{platform.python_version()} on {survey.situation.platform}, {survey.shell.python}",
        "torch": _torch(survey),
        "Triton": (survey.triton.version or "not installed") + (f" ({tritons})" if tritons else ""),
        "ptxas": "; ".join(assemblers) or ("none that works" if survey.assemblies else "not checked"),
        "C compiler": _compiler(host.c),
        "C++ compiler": _compiler(host.cxx),
        "xformers": survey.xformers.version if survey.xformers else "not installed",
    }


def _torch(survey: Survey) -> str:
    torch = survey.torch
    if torch is None:
        return "not installed"
    if torch.cuda is None:
        return f"{torch.version}, without CUDA"
    return f"{torch.version}, for {' '.join(map(str, torch.targets)) or 'unknown cards'}"


def _compiler(compiler: Compiler) -> str:
    return str(compiler.path or "not found")
