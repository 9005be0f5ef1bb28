"""What gpuguard knows about one fault."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Severity = Literal["error", "warning", "info"]


@dataclass(frozen=True)
class Diagnosis:
    """One fault: a stable `code`, what is wrong, the facts that show it, and what to do about it."""

    code: str
    severity: Severity
    summary: str
    evidence: dict[str, str] = field(hash=False)
    fix: str  # ours are `fixes.Fix`, which keeps the steps behind the text


def as_json(diagnosis: Diagnosis) -> dict[str, Any]:
    return {**asdict(diagnosis), "fix": str(diagnosis.fix)}
