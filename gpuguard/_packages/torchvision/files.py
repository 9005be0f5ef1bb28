"""The CUDA release that torchvision was built for."""

from dataclasses import replace
from pathlib import Path

from gpuguard._machine.companions import Package, with_build_in


def read(package: Package, folder: Path) -> Package:
    return replace(with_build_in(folder / "version.py", package), takes_nearest_cuda=True)
