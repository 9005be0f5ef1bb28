"""Where CUDA toolkits are installed."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path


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
