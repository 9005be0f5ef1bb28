"""Rules that foresee a failure from the machine's facts."""

from __future__ import annotations

from ..record import Diagnosis


def check() -> list[Diagnosis]:
    """Return the faults of this machine, the gravest first. This imports neither torch nor Triton, and starts no CUDA.

    A severity of "error" means that something will fail without the guard.
    """
    from .outlook import find_faults
    from .survey import read_survey

    return [finding.diagnosis for finding in find_faults(read_survey())]
