"""The errors that the doctor would find in a stack that is not installed yet, predicted from the tables."""

import enum
from collections.abc import Iterator
from typing import NamedTuple

from .attention import CHECKS_DTYPE_FROM, FIRST_FLASH, why_cutlass_unsupported
from .builds import Build
from .toolkits import Release, driver_runs_cubins, first_toolkit, load_table


class Gravity(enum.Enum):
    TORCH = "torch's own kernels fail"
    PACKAGE = "a package does not work"
    REPAIRED = "the guard repairs it at full speed"
    BY_HAND = "no choice of wheels bears on it"


class Mismatch(NamedTuple):
    package: str
    text: str
    gravity: Gravity = Gravity.PACKAGE


def torch_mismatches(build: Build, arch: int) -> Iterator[Mismatch]:
    """For a build that has code for the card."""
    texts = []
    if build.cuda < (first_toolkit(arch) or build.cuda):
        texts.append(f"CUDA {build.cuda} does not know sm_{arch}, so kernels compiled at run time will fail.")
    if reason := why_cutlass_unsupported(build.targets, arch):
        texts.append(f"torch's memory-efficient attention {reason}.")
    if arch < FIRST_FLASH and Release.parse(build.release.torch) < CHECKS_DTYPE_FROM:
        texts.append(f"torch {build.release.torch} sends bfloat16 attention to a kernel that sm_{arch} lacks.")
    return (Mismatch("torch", text, Gravity.TORCH) for text in texts)


def triton_mismatches(version: str, arch: int, driver: Release | None, platform: str) -> Iterator[Mismatch]:
    """Each Triton that bundles a ptxas for a card also knows that card."""
    series = Release.parse(version)
    row = next(row for row in reversed(load_table("builds")["ptxas"]) if Release.parse(row["since"]) <= series)
    if platform == "windows":
        ptxas = Release.parse(row.get("windows", row["cuda"]))
    else:
        first_newer, newer = row.get("newer", (0, row["cuda"]))
        ptxas = Release.parse(newer if arch >= first_newer else row["cuda"])
    if ptxas < (first_toolkit(arch) or ptxas):
        yield Mismatch(
            "triton", f"The ptxas of Triton {version} (CUDA {ptxas}) does not know sm_{arch}.", Gravity.REPAIRED
        )
    elif driver and not driver_runs_cubins(driver, ptxas):
        text = f"The driver cannot load what the ptxas of Triton {version} (CUDA {ptxas}) writes."
        yield Mismatch("triton", text, Gravity.REPAIRED)
