"""The question that every guard asks of an exception: is the environment to blame?"""

from __future__ import annotations

from .._containment import contained
from .._errors import GuardError
from .record import Diagnosis


def find_cause(error: BaseException, site: str) -> Diagnosis | None:
    """None for a user's bug, and for anything not recognised."""
    inner = error
    while wrapped := getattr(inner, "inner_exception", None):  # Dynamo's and Inductor's wrappers
        inner = wrapped
    if isinstance(inner, GuardError):
        return inner.diagnosis
    with contained(site, "diagnosing an error"):
        from .errors import classify  # its rules are compiled only once something has failed

        return classify(error)
    return None
