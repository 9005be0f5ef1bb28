"""Whether CTranslate2 will find the CUDA libraries that it opens by name."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gpuguard._core.fixes import Install, Step
from gpuguard._diagnosis.catalogue import describe
from gpuguard._diagnosis.checks.findings import Doctor, Finding
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._integrations.cuda_libraries.doctor import unfound_finding
from gpuguard._machine import cuda_wheels
from gpuguard._machine.elf import read_elf
from gpuguard._machine.inventory import name_in
from gpuguard._machine.packages import installed_version, package_folder
from gpuguard._machine.torch_needs import cuda_pins

from ..profile import SITE
from .guard import needed_libraries, out_of_reach

_WHEELS = {
    r"cublas\S*[._]11\b": "nvidia-cublas-cu11==11.11.3.6",
    r"cublas\S*[._]12\b": "nvidia-cublas-cu12==12.8.4.1",
    r"cudnn\S*[._]8\b": "nvidia-cudnn-cu12==8.9.7.29",
    r"cudnn\S*[._]9\b": "nvidia-cudnn-cu12==9.10.2.21",
}


class Needs(NamedTuple):
    absent: tuple[str, ...] = ()
    unfound: tuple[Path, ...] = ()  # in wheels, where the loader does not look
    torchs_cudnn: int | None = None  # its major release


def _read(machine: MachineInfo) -> Needs | None:
    folder, version = package_folder("ctranslate2"), installed_version("ctranslate2")
    if not (folder and version and machine.gpus) or sys.platform == "darwin":
        return None
    names, wheels = needed_libraries(folder, version), cuda_wheels.wheel_libraries()
    absent = tuple(name for name in names if name not in wheels and not cuda_wheels.is_findable(name))
    torch = machine.torch_folder if machine.torch and absent else None
    return Needs(absent, tuple(out_of_reach(names, wheels)), _torchs_cudnn(torch) if torch else None)


def _torchs_cudnn(torch: Path) -> int | None:
    main = read_elf(torch / "lib" / "libtorch_cuda.so")
    names = " ".join(main.needed if main else (path.name for path in torch.glob("lib/cudnn64_*.dll")))
    return int(found[1]) if (found := re.search(r"cudnn(?:64_|\.so\.)(\d+)", names)) else None


def check_libraries(machine: MachineInfo) -> Iterator[Finding]:
    needs: Needs = machine.packages["ctranslate2"] or Needs()
    if needs.unfound:
        yield unfound_finding(needs.unfound, "CTranslate2", machine)
    if absent := needs.absent:
        summary = f"CTranslate2, the engine of faster-whisper, needs {absent[0]} on the card, and it is not installed."
        fix = machine.shell.fix(*_supply(" ".join(absent), needs.torchs_cudnn, machine))
        yield Finding(describe("cuda-library-conflict", summary=summary, fix=fix), {SITE: "fails"})


def _supply(names: str, torchs_cudnn: int | None, machine: MachineInfo) -> list[Step]:
    """There is one cuDNN wheel, and torch chooses its release. So the engine is brought to that."""
    steps: list[Step] = []
    has_cudnn_8 = torchs_cudnn == 8 and machine.has_usable_gpu  # any torch that replaces this one brings 9
    if re.search(r"cudnn\w*(_|\.so\.)8\b", names) and not has_cudnn_8:
        steps = [Install(("ctranslate2>=4.5.0,<5",), no_deps=True)]
        names = re.sub(r"\S*(cublas\S*11|cudnn)\S*", "", names) + " cudnn_9" * (torchs_cudnn is None)
    elif "cudnn" in names and torchs_cudnn == 8:
        steps = [Install(("ctranslate2==4.4.0",), no_deps=True)] if has_cudnn_8 else machine.cure("torch")
        names = re.sub(r"\S*cudnn\S*", "", names)
    pins = cuda_pins()
    wheels = tuple(pins.get(name_in(wheel), wheel) for pattern, wheel in _WHEELS.items() if re.search(pattern, names))
    return [*steps, *([Install(wheels, no_deps=True)] if wheels else [])]


DOCTOR = Doctor(SITE, [check_libraries], read=_read)
