"""What a check is, and what comes of it. Both travel to and from the children as JSON."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

Status = Literal["passed", "failed", "skipped", "measured"]


@dataclass(frozen=True)
class Check:
    """With neither `forces` nor `faults`, the fast path itself must run."""

    group: str
    subject: str
    functions: Sequence[str]  # each "module:function" is given the device's name, and may return figures
    setup: str = "healthy"  # a name in `breakage.SETUPS`; the checks of one share a process
    needs: Sequence[str] = ()  # the sites whose libraries must be installed
    needs_gpu: bool = True
    forces: str | None = None  # this site is forced, and must say that it fell back
    faults: Sequence[str] = ()  # the guard must get round one of these
    workload: str | None = None  # its values are compared with those of the healthy check of this name

    @property
    def name(self) -> str:
        return f"{self.group}/{self.subject}"


@dataclass(frozen=True)
class Result:
    name: str
    status: Status
    detail: str
    figures: dict[str, float] = field(default_factory=dict)  # ratios of times
    remedies: list[str] = field(default_factory=list)  # what the guard did meanwhile, each as "action code"
    seconds: float = 0.0


@dataclass(frozen=True)
class SelftestReport:
    facts: dict[str, str]
    gpu: str | None  # None: what could run ran on the CPU
    results: list[Result]

    def count(self, status: Status) -> int:
        return sum(result.status == status for result in self.results)


class Skip(Exception):
    """The check does not apply here."""


class Failure(Exception):
    """The check has found a fault, and the process is still fit for the next one."""
