"""Whether Inductor takes the cards, and has the compilers and the cache that it builds with."""

from collections.abc import Iterator

from gpuguard._core.fixes import Note, SetVariable
from gpuguard._diagnosis.catalogue import describe
from gpuguard._diagnosis.checks.findings import Doctor, Finding
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._diagnosis.checks.triton_fixes import FIRST_INDUCTOR_ARCH
from gpuguard._toolchain import compiler_checks


def check_inductor(machine: MachineInfo) -> Iterator[Finding]:
    if gpu := next((gpu for gpu in machine.gpus if gpu.arch < FIRST_INDUCTOR_ARCH), None):
        summary = f"Inductor refuses {gpu}: it needs sm_{FIRST_INDUCTOR_ARCH} or later, under any torch."
        fix = machine.shell.fix(
            Note("A job that uses torch.compile runs without it under:"), SetVariable("TORCHDYNAMO_DISABLE", "1")
        )
        fault = describe("gpu-too-old-for-triton", summary=summary, fix=fix)
        # Triton still compiles simple kernels for such a card, but no product.
        features = ("torch.compile", "triton") if machine.triton.version else ("torch.compile",)
        yield Finding(fault, dict.fromkeys(features, "falls back"))


def _facts(machine: MachineInfo) -> dict[str, str]:
    compilers = {"C compiler": machine.host.c, "C++ compiler": machine.host.cxx}
    return {name: str(compiler.path or "not found") for name, compiler in compilers.items()}


DOCTOR = Doctor(
    "torch.compile",
    [
        check_inductor,
        compiler_checks.check_compilers,
        compiler_checks.check_python_headers,
        compiler_checks.check_caches,
    ],
    ["compiled_step"],
    facts=_facts,
)
