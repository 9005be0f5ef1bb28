"""A real build, with which `gpuguard fix` checks a toolkit that it has installed."""

from pathlib import Path

from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._diagnosis.checks.nvcc import fitting_toolkit
from gpuguard._machine import programs
from gpuguard._machine.children import scratch_folder
from gpuguard._machine.nvcc import installed_toolkits, nvcc_in
from gpuguard._toolchain.toolkit_home import home_for

_KERNEL = "#include <cuda_fp16.h>\n#include <cusparse.h>\n__global__ void clear(float* values) { *values = 0; }\n"
_SECONDS = 300


def nvcc_build(device: str) -> None:
    machine = MachineInfo()
    if (toolkit := fitting_toolkit(installed_toolkits(), machine.build, machine.usable_gpus)) is None:
        raise RuntimeError("no CUDA toolkit fits torch and the card")
    home = home_for(Path(toolkit.path))
    with scratch_folder() as scratch:
        (source := Path(scratch, "kernel.cu")).write_text(_KERNEL, encoding="ascii")
        options = (f"-arch=sm_{machine.usable_gpus[0].arch}", f"-I{home / 'include'}", "-o", source.with_suffix(".o"))
        finished = programs.run([nvcc_in(home), "-c", *options, source], _SECONDS)
    if finished.status != 0:
        raise RuntimeError(finished.output.strip()[-300:])
