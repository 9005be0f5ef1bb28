"""The CUDA release that torchaudio insists on, and what it reads files with."""

from dataclasses import replace
from pathlib import Path

from gpuguard._machine.companions import Package, with_build_in
from gpuguard._machine.inventory import read_text
from gpuguard._machine.packages import module_file

from . import CODECS


def read(package: Package, folder: Path) -> Package:
    return replace(
        with_build_in(folder / "version.py", package),
        needs_same_cuda_minor="ta_version != t_version" in read_text(folder / "_extension" / "utils.py"),
        needs="torchcodec" if "return load_with_torchcodec(" in read_text(folder / "__init__.py") else "",
        has_other_means=any(map(module_file, CODECS)),
    )
