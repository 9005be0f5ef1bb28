"""The CUDA releases that bitsandbytes has a library for, and what it asks of Triton."""

import os
import re
from dataclasses import replace
from pathlib import Path

from gpuguard._compat.toolkits import Release
from gpuguard._machine.companions import Package
from gpuguard._machine.inventory import read_text

_IMPORT_RAISES_BEFORE = Release(0, 43)


def read(package: Package, folder: Path) -> Package:
    builds = re.findall(r"libbitsandbytes_cuda(\d+)(\d)\.(?:so|dll)", " ".join(os.listdir(folder)))
    releases = tuple(sorted(Release(int(major), int(minor)) for major, minor in builds))
    kernel = read_text(folder / "triton" / "int8_matmul_mixed_dequantize.py")
    is_old = re.match(r"\d+\.\d+", package.version) and Release.parse(package.version) < _IMPORT_RAISES_BEFORE
    return replace(
        package,
        cuda_builds=None if os.environ.get("BNB_CUDA_VERSION") else releases,
        takes_nearest_cuda="_find_cuda_libs" in read_text(folder / "cextension.py"),
        moved_triton_api="triton.ops" if "from triton.ops." in kernel else "",
        import_needs="kernels" if is_old else None,
    )
