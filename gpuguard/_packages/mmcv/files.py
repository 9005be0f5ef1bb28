"""Whether mmcv's kernels were built. mmcv-lite has no compiled part, by the user's choice."""

from pathlib import Path

from gpuguard._machine.companions import Package, with_kernels_in


def read(package: Package, folder: Path) -> Package:
    libraries = list(folder.glob("_ext.*"))
    return with_kernels_in(libraries, package) if libraries else package
