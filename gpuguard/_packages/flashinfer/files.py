"""What FlashInfer asks of nvcc."""

import re
from dataclasses import replace
from pathlib import Path

from gpuguard._compat.toolkits import Release
from gpuguard._machine.companions import Package
from gpuguard._machine.inventory import read_text


def read(package: Package, folder: Path) -> Package:
    flags = read_text(folder / "jit" / "cpp_ext.py")
    least = re.search(r"SM 12\.x requires CUDA >= (\d+\.\d+)", read_text(folder / "compilation_context.py"))
    return replace(
        package,
        nvcc_flags_follow_torch="-static-global-template-stub" in flags and '"--version"' not in flags,
        nvcc_for_sm_12x=Release.parse(least[1]) if least else None,
    )
