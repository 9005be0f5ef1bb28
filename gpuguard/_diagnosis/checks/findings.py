"""A predicted fault, what it means for each way of using the GPU, and the record of the checks that find it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from gpuguard._core.record import Diagnosis
from gpuguard._packages import PROFILES

from .machine_info import MachineInfo

Feature = str  # a row of the doctor's table
Outcome = Literal["works", "repaired", "falls back", "unknown", "fails"]  # under the guard, from best to worst

EVERY_FEATURE = "*"
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)


@dataclass(frozen=True)
class Finding:
    diagnosis: Diagnosis
    outcomes: Mapping[Feature, Outcome] = field(default_factory=dict, hash=False)

    def outcome_for(self, feature: Feature) -> Outcome | None:
        return self.outcomes.get(feature) or self.outcomes.get(EVERY_FEATURE)


@dataclass(frozen=True)
class Doctor:
    """An integration's part of `gpuguard doctor`. Only `read` looks at the machine, and none of it imports torch."""

    feature: Feature
    checks: Sequence[Callable[[MachineInfo], Iterable[Finding]]]
    probes: Sequence[str] = ()  # functions of the integration's `probes` module, each given the device's name
    read: Callable[[MachineInfo], object] | None = None  # its result is in `machine.packages`
    facts: Callable[[MachineInfo], Mapping[str, str]] = lambda machine: {}
    is_absent: Callable[[MachineInfo, Sequence[Finding]], bool] = lambda machine, findings: False
    needs_gpu: bool = False


def for_all(outcome: Outcome) -> dict[Feature, Outcome]:
    return {EVERY_FEATURE: outcome}


def for_kernels(outcome: Outcome) -> dict[Feature, Outcome]:
    """For the users of Triton's compiler."""
    return dict.fromkeys(("torch.compile", "triton", *(each.name for each in PROFILES if each.uses_triton)), outcome)


# torch.compile and those packages' guards can do without Triton. A hand-written kernel cannot even be defined.
WITHOUT_TRITON: dict[Feature, Outcome] = {**for_kernels("falls back"), "triton": "fails"}
