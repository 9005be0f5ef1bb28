"""The build backend of a small extension: one real kernel, in a library that links torch's."""

import os
import subprocess
from pathlib import Path

from tests.fix.wheels import write_wheel


def compile_for(arch, nvcc, folder):
    """Return the library's bytes."""
    (folder / "kernel.cu").write_text("__global__ void nothing() {}\n")
    subprocess.run(["gcc", "-shared", "-x", "c", os.devnull, "-o", "libc10.so"], cwd=folder, check=True)
    subprocess.run(
        [nvcc, "--fatbin", f"-gencode=arch=compute_{arch},code=sm_{arch}", "kernel.cu"], cwd=folder, check=True
    )
    link = ["-Wl,-b,binary,kernel.fatbin,-b,elf64-x86-64", "-Wl,--no-as-needed,-z,noexecstack", "-L.", "-lc10"]
    subprocess.run(["gcc", "-shared", *link, "-o", "kernels.so"], cwd=folder, check=True)
    return (folder / "kernels.so").read_bytes()


def wheel(folder, version, library):
    return write_wheel(folder, "sample", version, {"sample/__init__.py": "", "sample/kernels.so": library}, ["torch"])


def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    arch, nvcc = os.environ["TORCH_CUDA_ARCH_LIST"].replace(".", ""), Path(os.environ["CUDA_HOME"], "bin", "nvcc")
    return wheel(Path(wheel_directory), "1.0", compile_for(arch, nvcc, Path.cwd())).name
