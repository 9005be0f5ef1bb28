"""CUDA toolkits: the PTX that each reads, the cards that it knows and the driver that it needs."""

from __future__ import annotations

import functools
import json
import re
from pathlib import Path
from typing import Any, NamedTuple


class Release(NamedTuple):
    """A CUDA or PTX version."""

    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"

    @classmethod
    def parse(cls, text: str) -> Release:
        match = re.match(r"(\d+)\.(\d+)", text)
        if not match:
            raise ValueError(f"{text!r} does not start with a version such as 12.8")
        return cls(int(match[1]), int(match[2]))


@functools.cache
def load_table(name: str, folder: Path = Path(__file__).parent / "data") -> Any:
    return json.loads((folder / f"{name}.json").read_text(encoding="utf-8"))


def cuda_of(version: str) -> Release | None:
    """The CUDA release in a version such as "0.21.0+cu124"."""
    found = re.search(r"\+cu(\d+)(\d)\b", version)
    return Release(int(found[1]), int(found[2])) if found else None


def newest_ptx(cuda: Release) -> Release | None:
    """The newest PTX that this toolkit's ptxas, or a driver for this CUDA, reads. None: not in the table."""
    version = load_table("toolkits")["newest_ptx"].get(str(cuda))
    return Release.parse(version) if version else None


def newest_ptx_for_driver(cuda: Release) -> Release:
    """Like `newest_ptx`, but a driver newer than the table reads at least all that is in it."""
    table = load_table("toolkits")["newest_ptx"]
    return max((Release.parse(ptx) for key, ptx in table.items() if Release.parse(key) <= cuda), default=Release(0, 0))


def _architecture_fact(arch: int, name: str) -> Release | None:
    version = load_table("toolkits")["architectures"].get(str(arch), {}).get(name)
    return Release.parse(version) if version else None


def first_toolkit(arch: int) -> Release | None:
    return _architecture_fact(arch, "first_toolkit")


def last_toolkit(arch: int) -> Release | None:
    """None: no toolkit in the table has dropped it."""
    return _architecture_fact(arch, "last_toolkit")


def first_ptx(arch: int) -> Release | None:
    return _architecture_fact(arch, "first_ptx")


def minimum_driver(cuda: Release, *, windows: bool) -> str | None:
    """The oldest driver that runs cubins from this toolkit."""
    drivers = load_table("toolkits")["minimum_driver"].get(str(cuda.major))
    return str(drivers["windows" if windows else "linux"]) if drivers else None


def driver_runs_cubins(driver_cuda: Release, toolkit: Release) -> bool:
    """Minor versions are compatible in both directions; only a newer major version needs a newer driver."""
    return driver_cuda.major >= toolkit.major


def nvcc_wheels(cuda: Release, *, has_cccl: bool) -> tuple[str, ...]:
    """NVIDIA's, which hold nvcc from CUDA 13. Each part is pinned: a newer NVVM writes PTX that ptxas cannot read."""
    parts = ("nvidia-cuda-nvcc", "nvidia-nvvm", "nvidia-cuda-crt") if cuda.major >= 13 else ()
    # CCCL's numbers have lagged behind the toolkit's since 13.3.
    cccl = (f"nvidia-cuda-cccl<{cuda.major}.{cuda.minor + 1}",) if parts and not has_cccl else ()
    return (*(f"{name}=={cuda}.*" for name in parts), *cccl)
