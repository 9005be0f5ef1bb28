"""All that the doctor has to say, before it is given a form."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass

from gpuguard import _side_stack
from gpuguard._core import policy
from gpuguard._core.containment import contained
from gpuguard._core.record import Diagnosis
from gpuguard._diagnosis.checks.findings import Feature, Finding
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._side_stack import stored
from gpuguard._startup.enabling import describe_state

from .predictions import PARTS, ROWS, Prediction, find_faults, predict_outcomes, read_machine_and_packages
from .probes import ProbeResult, run_probes, try_patches


@dataclass(frozen=True)
class DoctorReport:
    facts: dict[str, str]
    predictions: dict[Feature, Prediction]
    diagnoses: list[Diagnosis]
    probes: Sequence[ProbeResult] = ()

    @property
    def will_fail(self) -> bool:
        return any(diagnosis.severity == "error" for diagnosis in self.diagnoses)

    @property
    def is_incomplete(self) -> bool:
        """Whether one of our own checks crashed."""
        return any(diagnosis.code == "guard-error" for diagnosis in self.diagnoses)


def examine(probed: Sequence[Feature] | None, timeout: float) -> DoctorReport:
    """`probed` is None for no probes, and empty for all."""
    machine = read_machine_and_packages()
    findings = find_faults(machine)
    probes: list[ProbeResult] = []
    if probed is not None and machine.torch:
        predicted = predict_outcomes(machine, findings, policy.settings)
        present = [feature for feature in probed or ROWS if predicted[feature].outcome != "absent"]
        probes = run_probes(present, "cuda" if machine.gpus and not machine.torch.other_gpu else "cpu", timeout)
        findings += map(Finding, try_patches(present, timeout))
    return conclude(machine, findings, probes)


def conclude(machine: MachineInfo, findings: Sequence[Finding], probes: Sequence[ProbeResult] = ()) -> DoctorReport:
    seen = [Finding(probe.diagnosis, {probe.feature: probe.outcome}) for probe in probes if probe.diagnosis]
    predicted = [finding.diagnosis for finding in findings]
    errors = [diagnosis for diagnosis in predicted if diagnosis.severity == "error"]
    for finding in seen:
        if all(finding.diagnosis.code != error.code for error in errors):
            errors.append(finding.diagnosis)
    diagnoses = errors + [diagnosis for diagnosis in predicted if diagnosis.severity != "error"]
    return DoctorReport(
        _facts(machine), predict_outcomes(machine, [*findings, *seen], policy.settings), diagnoses, probes
    )


def _facts(machine: MachineInfo) -> dict[str, str]:
    nvml = machine.nvml
    gpus = {f"GPU {gpu.index}": f"{gpu}{'' if gpu in machine.gpus else ', hidden'}" for gpu in nvml.gpus}
    facts = {
        **(gpus or {"GPU": "none found"}),
        "driver": f"{nvml.driver.version}, up to CUDA {nvml.driver.cuda}" if nvml.driver else f"none ({nvml.problem})",
        "Python": f"{platform.python_version()} on {machine.constraints.platform}, {machine.shell.python}",
        "start-up hook": describe_state(),
    }
    if side_stack := _side_stack.in_use() or stored.why_unused():
        facts["side stack"] = side_stack
    for _, doctor in PARTS:
        with contained("doctor", f"describing {doctor.feature}"):
            facts |= doctor.facts(machine)
    return facts
