"""What ComfyUI's own settings cost."""

from collections.abc import Iterator

from gpuguard._diagnosis.catalogue import describe
from gpuguard._diagnosis.checks.findings import Doctor, Finding
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._machine.packages import installed_version

from ..profile import SITE

_ALLOCATOR = (
    'ComfyUI by default chooses cudaMallocAsync, under which torch.compile(mode="reduce-overhead") cannot use CUDA '
    "graphs."
)


def check_allocator(machine: MachineInfo) -> Iterator[Finding]:
    if machine.packages["comfyui"] and machine.has_usable_gpu:
        fix = machine.shell.fix("For CUDA graphs, start ComfyUI with --disable-cuda-malloc.")
        yield Finding(describe("cudagraphs-allocator-conflict", summary=_ALLOCATOR, fix=fix, severity="info"))


DOCTOR = Doctor(SITE, [check_allocator], read=lambda machine: installed_version("comfyui-frontend-package"))
