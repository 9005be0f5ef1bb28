"""The CUDA release that torchvision was built for. conda's CPU build does not say that it is one."""

from dataclasses import replace
from pathlib import Path

from gpuguard._machine.companions import Package, with_build_in, with_kernels_in


def read(package: Package, folder: Path) -> Package:
    package = replace(with_build_in(folder / "version.py", package), takes_nearest_cuda=True)
    libraries = list(folder.glob("_C*.*")) if package.cuda_builds is None else []
    return with_kernels_in(libraries, package) if libraries else package
