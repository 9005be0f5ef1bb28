"""All that the doctor reads of the packages around torch."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath

from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._machine import cuda_wheels
from gpuguard._machine.elf import read_elf
from gpuguard._machine.fatbins import read_targets
from gpuguard._machine.inventory import Distribution, installed_distributions, read_text
from gpuguard._machine.native_code import TorchLibraries
from gpuguard._machine.nvcc import Nvcc, installed_toolkits, read_nvcc
from gpuguard._machine.packages import package_folder
from gpuguard._machine.torch_needs import Unloadable, find_unloadable

from . import COMPANIONS
from .ctranslate2_models import needed_libraries, out_of_reach
from .packages import Package, read_package

ALWAYS_BUILD = ("flashinfer-python", "deepspeed")
_MODULES = {"flashinfer-python": "flashinfer", **{name: name for name in (*COMPANIONS, "peft", "diffusers")}}
_WITH_OWN_ROW = ("torch", "flash-attn", "flash-attn-3", "sageattention")
_DO_WITHOUT_NVCC = ("peft", "transformers")  # each builds for a rare model, and goes on in torch if that fails
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_MAX_SOURCES_READ = 200


@dataclass(frozen=True)
class Surroundings:
    packages: Mapping[str, Package] = field(default_factory=dict, hash=False)  # the companions, and all that need torch
    builders: tuple[Package, ...] = ()  # those that compile CUDA code at run time
    nvcc: Nvcc | None = None  # read only where there is a builder
    toolkits: Mapping[str, PurePath] = field(default_factory=dict, hash=False)
    shadowed: tuple[cuda_wheels.Shadowed, ...] = ()
    unfound: Mapping[str, tuple[PurePath, ...]] = field(default_factory=dict, hash=False)  # wheels' libraries, by user
    absent_libraries: tuple[str, ...] = ()  # those that CTranslate2 needs, and that are nowhere
    allocator_settings: Mapping[str, str] = field(default_factory=dict, hash=False)
    has_comfyui: bool = False
    unloadable: tuple[Unloadable, ...] = ()  # torch's own CUDA libraries
    torchs_cudnn: int | None = None  # its major release


def read_surroundings(machine: MachineInfo) -> Surroundings:
    distributions = installed_distributions()
    packages = _read_packages(machine, distributions)
    builders = tuple(package for name, package in packages.items() if _builds(package, distributions))
    wants_nvcc = bool(builders) and machine.has_usable_gpu
    torch = machine.torch_folder if machine.torch else None
    unfound, absent = _read_ctranslate2(distributions.get("ctranslate2")) if machine.gpus else ({}, ())
    if torch and (builtins := cuda_wheels.unreachable_nvrtc_builtins(torch)):
        unfound["NVRTC"] = (builtins,)
    return Surroundings(
        packages,
        builders,
        read_nvcc() if wants_nvcc else None,
        installed_toolkits() if wants_nvcc else {},
        tuple(cuda_wheels.find_shadowed(torch)) if torch else (),
        unfound,
        absent,
        {name: os.environ[name] for name in _ALLOCATOR_VARIABLES if name in os.environ},
        "comfyui-frontend-package" in distributions,
        tuple(find_unloadable(torch)) if torch else (),
        _torchs_cudnn(torch) if torch and absent else None,
    )


def _torchs_cudnn(torch: Path) -> int | None:
    main = read_elf(torch / "lib" / "libtorch_cuda.so")
    names = " ".join(main.needed if main else (path.name for path in torch.glob("lib/cudnn64_*.dll")))
    return int(found[1]) if (found := re.search(r"cudnn(?:64_|\.so\.)(\d+)", names)) else None


def _read_packages(machine: MachineInfo, distributions: Mapping[str, Distribution]) -> dict[str, Package]:
    if machine.torch is None or machine.torch_folder is None:
        return {}
    libraries, packages = TorchLibraries(machine.torch_folder), {}
    for name in dict.fromkeys((*COMPANIONS, *ALWAYS_BUILD, *distributions)):
        distribution = distributions.get(name)
        folder = package_folder(_MODULES[name]) if name in _MODULES else None
        if (folder or distribution) and name not in _WITH_OWN_ROW and not name.startswith("nvidia-"):
            extension = machine.constraints.extensions.get(name)
            package = read_package(name, folder, distribution, machine.torch, libraries)
            if extension and distribution:  # many do not say that they need torch
                package = replace(
                    package or Package(name, distribution.version), why_unloadable=extension.why_unloadable
                )
            if package:
                kernels = extension.libraries if extension else _kernel_libraries(package, folder, machine)
                targets = {target for path in kernels if machine.has_usable_gpu for target in read_targets(path)}
                packages[name] = replace(package, targets=tuple(sorted(targets)))
    return packages


def _kernel_libraries(companion: Package, folder: Path | None, machine: MachineInfo) -> list[Path]:
    """The other companions work without their own kernels."""
    cuda = machine.torch.cuda if machine.torch else None
    patterns = {"torchvision": "_C*.*", "bitsandbytes": f"libbitsandbytes_cuda{str(cuda).replace('.', '')}.*"}
    return list(folder.glob(patterns[companion.name])) if folder and companion.name in patterns else []


def _builds(package: Package, distributions: Mapping[str, Distribution]) -> bool:
    """Any other package counts if it has no compiled part, has CUDA sources or needs ninja, and uses torch's JIT."""
    if package.name in ALWAYS_BUILD:
        return package.name == "deepspeed" or "flashinfer-jit-cache" not in distributions
    distribution = distributions.get(package.name)
    if distribution is None or package.name in (*COMPANIONS, *_DO_WITHOUT_NVCC):
        return False
    kinds = {path.suffix for path in distribution.files(".cu", ".so", ".pyd")}
    if kinds - {".cu"} or not (kinds or "ninja" in package.requirements):
        return False
    return any("cpp_extension" in read_text(path) for path in distribution.files(".py")[:_MAX_SOURCES_READ])


def _read_ctranslate2(distribution: Distribution | None) -> tuple[dict[str, tuple[Path, ...]], tuple[str, ...]]:
    folder = package_folder("ctranslate2") if distribution and sys.platform != "darwin" else None
    if distribution is None or folder is None:
        return {}, ()
    names, wheels = needed_libraries(folder, distribution.version), cuda_wheels.wheel_libraries()
    absent = tuple(name for name in names if name not in wheels and not cuda_wheels.is_findable(name))
    unfound = tuple(out_of_reach(names, wheels))
    return {"CTranslate2": unfound} if unfound else {}, absent
