"""Where CUDA toolkits are installed."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from gpuguard._compat.toolkits import Release

from .programs import on_path

FROM_CONDA_FORGE = "conda-forge-nvcc"  # the wheel into which `gpuguard fix` packs that


def nvidias_folders() -> list[Path]:
    """Those that NVIDIA's installers and Linux distributions make, in the order of their names."""
    if sys.platform == "win32":
        root = Path(os.environ.get("PROGRAMFILES", r"C:\Program Files"), "NVIDIA GPU Computing Toolkit", "CUDA")
        return sorted(root.glob("v*"))
    return sorted([*Path("/usr/local").glob("cuda*"), *Path("/opt").glob("cuda*")])


def toolkit_folders() -> Iterator[Path]:
    """The user's choice first, then conda's, then the newest."""
    yield from (Path(folder) for name in ("CUDA_PATH", "CUDA_HOME") if (folder := os.environ.get(name)))
    yield Path(sys.prefix, "Library" if sys.platform == "win32" else "")
    yield from reversed(nvidias_folders())


def wheel_toolkits() -> list[Path]:
    sites = [Path(entry) for entry in sys.path if isinstance(entry, str) and os.path.isabs(entry)]
    patterns = ("nvidia/cu[1-9]*", FROM_CONDA_FORGE.replace("-", "_"))
    return [home for site in sites for pattern in patterns for home in site.glob(pattern)]


def conda_for_nvcc(cuda: Release) -> Path | None:
    """The program with which conda-forge's nvcc can be fetched, which that has from CUDA 12."""
    named = (Path(os.environ.get(variable, "")) for variable in ("MAMBA_EXE", "CONDA_EXE"))
    places = (
        (*named, *map(on_path, ("micromamba", "mamba", "conda")))
        if sys.platform == "linux" and cuda.major >= 12
        else ()
    )
    return next((place for place in places if place and place.is_absolute() and place.is_file()), None)
