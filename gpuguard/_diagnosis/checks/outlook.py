"""From the facts to all their faults, and from those to what each way of using the GPU will do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from ..._containment import contained
from ..._policy import Settings, Site
from ..record import Severity
from . import attention, compilers, library_path, torch_package, triton_package, windows
from .findings import FEATURES, OUTCOMES, Feature, Finding, Outcome
from .survey import Survey

# In the order in which a job would meet their faults.
RULES = (
    torch_package.check_torch_package,
    windows.check_vc_runtime,
    library_path.check_library_path,
    torch_package.check_cards,
    triton_package.check_triton_package,
    triton_package.check_inductor,
    compilers.check_compilers,
    compilers.check_python_headers,
    compilers.check_caches,
    triton_package.check_assemblies,
    triton_package.check_triton_release,
    triton_package.check_ptxas_variable,
    windows.check_cuda_path,
    windows.check_long_paths,
    attention.check_sdpa,
    attention.check_xformers,
)
_SITES: dict[Feature, Site] = {
    "eager": "device",
    "torch.compile": "compile",
    "triton": "triton",
    "sdpa": "sdpa",
    "xformers": "xformers",
}
_ALLOWED: dict[str, tuple[Outcome, ...]] = {"fallback": ("repaired", "falls back"), "repair": ("repaired",)}


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome | Literal["absent"]
    why: str = ""
    code: str | None = None


def find_faults(survey: Survey) -> list[Finding]:
    """The gravest first."""
    findings: list[Finding] = []
    for rule in RULES:
        with contained("doctor", rule.__name__):
            findings += [finding for finding in rule(survey) if finding not in findings]
    return sorted(findings, key=lambda finding: get_args(Severity).index(finding.diagnosis.severity))


def judge(survey: Survey, findings: Sequence[Finding], settings: Settings) -> dict[Feature, Verdict]:
    return {feature: _judge(feature, survey, findings, settings) for feature in FEATURES}


def _judge(feature: Feature, survey: Survey, findings: Sequence[Finding], settings: Settings) -> Verdict:
    relevant = [finding for finding in findings if feature in finding.outcomes]
    is_absent = {"triton": not survey.triton.version, "xformers": not survey.xformers}.get(feature)
    if is_absent and not any("triton" in finding.diagnosis.code for finding in relevant):
        return Verdict("absent", "not installed")
    if not relevant:
        if survey.has_usable_card:
            return Verdict("works")
        needs_card = feature in ("triton", "xformers")
        return Verdict("absent", "needs an NVIDIA card") if needs_card else Verdict("works", "without an NVIDIA card")
    worst = max(relevant, key=lambda finding: OUTCOMES.index(finding.outcomes[feature]))
    outcome, why, code = worst.outcomes[feature], worst.diagnosis.summary, worst.diagnosis.code
    if outcome != "fails":
        if _SITES[feature] in settings.disabled:
            return Verdict("fails", f"{why} GPUGUARD_DISABLE turns its guard off.", code)
        if outcome not in _ALLOWED.get(settings.mode, ()):
            return Verdict("fails", f"{why} GPUGUARD_MODE={settings.mode} allows no way round.", code)
    return Verdict(outcome, why, code)
