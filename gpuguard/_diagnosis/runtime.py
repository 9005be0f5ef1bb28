"""The question that every guard asks of an exception: is the environment to blame?"""

from gpuguard._core.containment import contained
from gpuguard._core.errors import GuardError, unwrapped
from gpuguard._core.record import Diagnosis
from gpuguard._core.state import delaying_forks


def find_cause(error: BaseException, site: str) -> Diagnosis | None:
    """None for a user's bug, and for anything not recognised."""
    inner = unwrapped(error)
    if isinstance(inner, GuardError):
        return inner.diagnosis
    with contained(site, "diagnosing an error"), delaying_forks():
        from .changed_torch import behind_failed_import
        from .exceptions import classify

        cause = classify(error)
        return cause and (behind_failed_import(error) or cause)
    return None


def is_lasting(diagnosis: Diagnosis) -> bool:
    """Whether every later compile in this process would fail in the same way."""
    from .catalogue import CAUSES

    return diagnosis.code in CAUSES and CAUSES[diagnosis.code].lasting
