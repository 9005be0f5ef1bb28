"""The doctor's probe of torch's own kernels."""

from gpuguard._diagnosis.checks.probe_values import compare, row_energy


def eager_reduction(device: str) -> None:
    compare(row_energy, row_energy, [(8, 256)], device)
