"""Whether torch's attention has kernels for the cards."""

from collections.abc import Iterator

from gpuguard._compat.attention import CHECKS_DTYPE_FROM, FIRST_FLASH, why_cutlass_unsupported
from gpuguard._compat.toolkits import Release
from gpuguard._core.fixes import Manual, one_of
from gpuguard._diagnosis.catalogue import describe
from gpuguard._diagnosis.checks.findings import Doctor, Finding
from gpuguard._diagnosis.checks.machine_info import MachineInfo


def check_sdpa(machine: MachineInfo) -> Iterator[Finding]:
    if machine.torch is None:
        return
    for gpu in machine.usable_gpus:
        if reason := why_cutlass_unsupported(machine.torch.targets, gpu.arch):
            summary = f"torch's memory-efficient attention {reason}."
            fix = machine.shell.fix(*machine.cure("torch"))
            yield Finding(describe("attention-kernel-wrong-arch", summary=summary, fix=fix), {"sdpa": "falls back"})
        elif gpu.arch < FIRST_FLASH and Release.parse(machine.torch.version) < CHECKS_DTYPE_FROM:
            summary = f"torch {machine.torch.version} sends bfloat16 attention to a kernel that {gpu} lacks."
            fix = machine.shell.fix(one_of([Manual("Use float16 or float32.")], machine.cure("torch")))
            yield Finding(describe("dtype-unsupported-on-gpu", summary=summary, fix=fix), {"sdpa": "falls back"})


DOCTOR = Doctor("sdpa", [check_sdpa], ["sdpa_attention"])
