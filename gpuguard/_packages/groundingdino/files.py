"""Whether GroundingDINO's kernel was built. A fork without its source needs none."""

from pathlib import Path

from gpuguard._machine.companions import Package, with_kernels_in
from gpuguard._machine.inventory import read_text


def read(package: Package, folder: Path) -> Package:
    has_kernel = "_C.ms_deform_attn" in read_text(folder / "models" / "GroundingDINO" / "ms_deform_attn.py")
    return with_kernels_in(folder.glob("_C.*"), package) if has_kernel else package
