"""Predicting what will work on this machine, from each integration's checks and probes."""

from gpuguard._core.record import Diagnosis


def check() -> list[Diagnosis]:
    """Return the faults of this machine, the gravest first. This imports neither torch nor Triton, and starts no CUDA.

    A severity of "error" means that something will fail without the guard.
    """
    from .predictions import find_faults, read_machine_and_packages

    return [finding.diagnosis for finding in find_faults(read_machine_and_packages())]
