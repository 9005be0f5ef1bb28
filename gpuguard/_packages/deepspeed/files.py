"""Where there is a card, DeepSpeed's import asks nvcc for its version."""

from dataclasses import replace
from pathlib import Path

from gpuguard._machine.companions import Package


def read(package: Package, folder: Path) -> Package:
    return replace(package, import_needs="nvcc")
