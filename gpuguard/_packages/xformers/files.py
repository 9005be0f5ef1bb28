"""The CUDA release that xformers was built for, and what it asks of Triton."""

from dataclasses import replace
from pathlib import Path

from gpuguard._machine.companions import Package, with_build_in
from gpuguard._machine.inventory import read_text


def read(package: Package, folder: Path) -> Package:
    source = read_text(folder / "triton" / "vararg_kernel.py")
    assigns_src = ".src = " in source and "_unsafe_update_src" not in source
    return replace(
        package,
        cuda_builds=with_build_in(folder / "cpp_lib.json", package).cuda_builds,
        moved_triton_api="JITFunction.src" if assigns_src else "",
        first_triton_arch=80,
    )
