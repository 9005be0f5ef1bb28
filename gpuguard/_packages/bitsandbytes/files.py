"""The CUDA releases that bitsandbytes has a library for, and what it asks of Triton."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from gpuguard._compat.architectures import covers
from gpuguard._compat.toolkits import Release
from gpuguard._machine.companions import Package
from gpuguard._machine.fatbins import read_targets
from gpuguard._machine.inventory import read_text

FIRST_IN_TORCH = Release(0, 45)  # the native functions of earlier releases have other arguments and layouts
_IMPORT_RAISES_BEFORE = Release(0, 43)


def libraries_in(folder: Path) -> dict[Release, Path]:
    names = (re.fullmatch(r"libbitsandbytes_cuda(\d+)(\d)\.(?:so|dll)", name) for name in os.listdir(folder))
    return {Release(int(name[1]), int(name[2])): folder / name[0] for name in names if name}


def siblings(libraries: Mapping[Release, Path], archs: Collection[int], cuda: Release) -> Iterator[Path]:
    """Those that can serve these cards beside torch's CUDA libraries, the nearest earlier release first."""
    for release in sorted(libraries, key=lambda each: (each > cuda, abs(each.minor - cuda.minor))):
        targets = read_targets(libraries[release]) if release.major == cuda.major else ()
        compiled = [target for target in targets if release <= cuda or not target.is_ptx]  # a driver may lack newer PTX
        if all(covers(compiled, arch, release) for arch in archs):
            yield libraries[release]


def read(package: Package, folder: Path) -> Package:
    releases = tuple(sorted(libraries_in(folder)))
    kernel = read_text(folder / "triton" / "int8_matmul_mixed_dequantize.py")
    is_old = re.match(r"\d+\.\d+", package.version) and Release.parse(package.version) < _IMPORT_RAISES_BEFORE
    return replace(
        package,
        cuda_builds=None if os.environ.get("BNB_CUDA_VERSION") else releases,
        takes_nearest_cuda="_find_cuda_libs" in read_text(folder / "cextension.py"),
        moved_triton_api="triton.ops" if "from triton.ops." in kernel else "",
        import_needs="kernels" if is_old else None,
    )


def without_kernels(package: Package, folder: Path, archs: Collection[int], cuda: Release) -> str:
    if any(siblings(libraries_in(folder), archs, cuda)):
        return "repaired"
    return (
        "falls back"
        if re.match(r"\d+\.\d+", package.version) and Release.parse(package.version) >= FIRST_IN_TORCH
        else "fails"
    )
