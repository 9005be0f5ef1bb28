"""What ONNX Runtime's CUDA provider needs, and the build that goes with torch's CUDA."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gpuguard._compat.architectures import covers
from gpuguard._core.fixes import Install, Step, Uninstall
from gpuguard._core.record import Diagnosis
from gpuguard._diagnosis.catalogue import describe
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._machine import cuda_wheels
from gpuguard._machine.binaries import imported_dlls
from gpuguard._machine.elf import read_elf
from gpuguard._machine.fatbins import read_targets
from gpuguard._machine.gpus import Gpu
from gpuguard._machine.inventory import installed_distributions, read_text

GPU_BUILD = "onnxruntime-gpu"
_FOR_CUDA = {11: ">=1.16,<1.19", 12: ">=1.19,<1.27", 13: ">=1.27"}
_CUDNN_PART = re.compile(r"cudnn_\w+64_9\.dll")  # on Windows cuDNN opens these by name
_CUDA_RELEASE = re.compile(r"(?:cudart|cublas\w*?)(?:64_|\.so\.)(\d\d)")


class Provider(NamedTuple):
    is_built: bool
    absent: tuple[str, ...] = ()  # of the CUDA libraries that it links
    unfound: tuple[Path, ...] = ()  # in wheels, where the loader does not look
    lacking: Gpu | None = None  # a card that it has no code for

    @property
    def may_start(self) -> bool:
        return self.is_built and not self.absent and not self.lacking


def read_provider(folder: Path, gpus: Sequence[Gpu]) -> Provider:
    """The CPU build, installed over the other, leaves that one's provider behind and replaces the rest."""
    library = next(folder.glob("capi/*onnxruntime_providers_cuda.*"), None)
    if library is None or "package_name = 'onnxruntime'" in read_text(folder / "capi" / "build_and_package_info.py"):
        return Provider(False)
    elf, wheels = read_elf(library), {name.lower(): path for name, path in cuda_wheels.wheel_libraries().items()}
    linked = list(filter(cuda_wheels.CUDA_LIBRARY.fullmatch, elf.needed if elf else imported_dlls(library) or ()))
    linked += filter(_CUDNN_PART.fullmatch, wheels) if "cudnn64_9.dll" in linked else ()
    sought = [name for name in linked if not cuda_wheels.is_findable(name, elf.folders if elf else ())]
    targets = read_targets(library)
    return Provider(
        True,
        tuple(name for name in sought if name.lower() not in wheels),
        tuple(wheels[name.lower()] for name in sought if name.lower() in wheels),
        next((gpu for gpu in gpus if targets and not covers(targets, gpu.arch)), None),
    )


def diagnose(provider: Provider, machine: MachineInfo, failure: str = "") -> Diagnosis:
    """Why a session is not on the card. Beside a CUDA build of torch, its libraries serve."""
    cuda = machine.torch.cuda if machine.torch else None
    releases = _FOR_CUDA.get(cuda.major if cuda else 12, "")
    build = Install((GPU_BUILD + releases,), no_deps=True) if cuda else Install((f"{GPU_BUILD}[cuda,cudnn]{releases}",))
    if not provider.is_built:
        steps: list[Step] = [Install((GPU_BUILD + releases,), no_deps=True, reinstall=True), *[build] * (not cuda)]
        steps[:0] = [Uninstall(("onnxruntime",))] * ("onnxruntime" in installed_distributions())
        summary = "The ONNX Runtime that is imported is the CPU build."
        is_seen_by_doctor = GPU_BUILD in installed_distributions()
        fix = machine.shell.fix(*steps, is_exact=is_seen_by_doctor)
        return describe("extension-built-without-cuda", summary=summary, fix=fix)
    if provider.absent:
        summary = f"ONNX Runtime's CUDA provider needs {provider.absent[0]}, which is not installed."
        wanted = _CUDA_RELEASE.search(names := " ".join(provider.absent))
        is_for_another_cuda = cuda is None or (wanted and int(wanted[1]) != cuda.major)
        by_hand = f"Install {provider.absent[0]}, or a release of {GPU_BUILD} that goes with torch's libraries."
        fix = machine.shell.fix(build if is_for_another_cuda else by_hand)
        return describe("cuda-library-conflict", summary=summary, fix=fix, libraries=names)
    if provider.lacking:
        summary = f"ONNX Runtime's CUDA provider has no code for {provider.lacking}."
        return describe("extension-lacks-gpu-arch", summary=summary, fix=f"Install a release of {GPU_BUILD} that has.")
    summary = "ONNX Runtime's CUDA provider did not start, although its libraries are installed."
    advice = "ONNX Runtime has printed its reason above. `gpuguard doctor` checks the driver and the libraries."
    return describe("cuda-library-conflict", summary=summary, fix=advice, error=failure)
