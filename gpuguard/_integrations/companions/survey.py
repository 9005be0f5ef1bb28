"""All that the doctor reads of the packages around torch."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._machine.companions import Package, read_package
from gpuguard._machine.fatbins import read_targets
from gpuguard._machine.gpus import ALLOCATOR_VARIABLES
from gpuguard._machine.inventory import Distribution, installed_distributions, read_text
from gpuguard._machine.native_code import TorchLibraries, says_it_lacks_cuda
from gpuguard._machine.nvcc import Nvcc, installed_toolkits, read_nvcc
from gpuguard._machine.packages import package_folder
from gpuguard._packages import COMPANIONS, PROFILES, owner_of, profile_of

_MAX_SOURCES_READ = 200


@dataclass(frozen=True)
class Surroundings:
    packages: Mapping[str, Package] = field(default_factory=dict, hash=False)  # the companions, and all that need torch
    builders: tuple[Package, ...] = ()  # those that compile CUDA code at run time
    nvcc: Nvcc | None = None  # read only where there is a builder
    toolkits: tuple[Nvcc, ...] = ()
    allocator_settings: Mapping[str, str] = field(default_factory=dict, hash=False)


def read_surroundings(machine: MachineInfo) -> Surroundings:
    distributions = installed_distributions()
    packages = _read_packages(machine, distributions)
    builders = tuple(package for package in packages.values() if _builds(package, distributions))
    wants_nvcc = bool(builders) and machine.has_usable_gpu
    return Surroundings(
        packages,
        builders,
        read_nvcc() if wants_nvcc else None,
        tuple(installed_toolkits()) if wants_nvcc else (),
        {name: os.environ[name] for name in ALLOCATOR_VARIABLES if name in os.environ},
    )


def _read_packages(machine: MachineInfo, distributions: Mapping[str, Distribution]) -> dict[str, Package]:
    if machine.torch is None or machine.torch_folder is None:
        return {}
    libraries, packages = TorchLibraries(machine.torch_folder), {}
    modules = {each.name: each.modules[0] for each in PROFILES if each.name in COMPANIONS or "files" in each.parts}
    for name in dict.fromkeys((*modules, *distributions)):
        distribution, folder = distributions.get(name), package_folder(modules[name]) if name in modules else None
        is_checked_elsewhere = name == "torch" or (owner_of(name).has_own_row and name not in COMPANIONS)
        if (folder or distribution) and not is_checked_elsewhere and not name.startswith("nvidia-"):
            extension = machine.constraints.extensions.get(name)
            package = read_package(name, folder, distribution, machine.torch, libraries)
            if extension and distribution:  # many do not say that they need torch
                package = package or Package(name, distribution.version)
                package = replace(package, why_unloadable=extension.why_unloadable)
            if package:
                pattern = profile_of(name).kernels.format(cuda=str(machine.torch.cuda).replace(".", ""))
                kernels = extension.libraries if extension else folder.glob(pattern) if folder and pattern else ()
                targets = {target for path in kernels if machine.has_usable_gpu for target in read_targets(path)}
                if extension and machine.has_usable_gpu and not targets:
                    package = replace(package, says_it_lacks_cuda=any(map(says_it_lacks_cuda, extension.libraries)))
                packages[name] = replace(
                    package, targets=tuple(sorted(targets)), without_kernels=_without_kernels(package, folder, machine)
                )
    return packages


def _without_kernels(package: Package, folder: Path | None, machine: MachineInfo) -> Any:
    profile, archs = profile_of(package.name), {gpu.arch for gpu in machine.usable_gpus}
    if folder and archs and (ask := getattr(profile.part("files"), "without_kernels", None)):
        return ask(package, folder, archs, machine.build.cuda)
    return "falls back" if profile.has_fallback else "fails"


def _builds(package: Package, distributions: Mapping[str, Distribution]) -> bool:
    """An unknown package counts if it has no compiled part, has CUDA sources or needs ninja, and uses torch's JIT."""
    profile, distribution = profile_of(package.name), distributions.get(package.name)
    if profile.needs_nvcc is not None:
        return profile.needs_nvcc and profile.prebuilt_in not in distributions
    if distribution is None or package.name in COMPANIONS:
        return False
    kinds = {path.suffix for path in distribution.files(".cu", ".so", ".pyd")}
    if kinds - {".cu"} or not (kinds or "ninja" in package.requirements):
        return False
    return any("cpp_extension" in read_text(path) for path in distribution.files(".py")[:_MAX_SOURCES_READ])
