"""The facts from which an install command is chosen."""

import platform
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from packaging.specifiers import SpecifierSet

from gpuguard._compat.companions import STACK
from gpuguard._compat.install import Extension, InstallConstraints, Pin
from gpuguard._compat.toolkits import Release

from .companions import Package, has_ffmpeg, with_its_files
from .dependents import linked_libraries, native_libraries
from .elf import read_elf
from .gpus import read_nvml
from .inventory import Distribution, canonical, installed_distributions
from .native_code import TorchLibraries
from .packages import package_folder
from .torch_build import TorchBuild

BUILT_FOR = re.compile(r"\+.*(?:torch|pt)(\d)\.?(\d+)(.*andhigher)?")  # 2.8.3+cu12torch2.8, 2.1.2+pt26cu124
_ONE_RELEASE = re.compile(r"==(\d+\.\d+)[^,]*")


def read_constraints(torch: TorchBuild | None, archs: Iterable[int]) -> InstallConstraints:
    distributions = {name: each for name, each in installed_distributions().items() if name != "torch"}
    companions = {name: each.version for name, each in distributions.items() if name in STACK}
    on_disk = {name: with_its_files(Package(name, ""), Path(each.site, name)) for name, each in distributions.items()}
    pins = [pin for name, each in distributions.items() for pin in _pins_of(each, on_disk[name])]
    cudas = {name: on_disk[name].cuda_builds for name in companions}
    driver = read_nvml().driver
    return InstallConstraints(
        archs=tuple(archs),
        driver=driver.cuda if driver else None,
        platform=this_platform(),
        python=Release(*sys.version_info[:2]),
        torch=torch.version if torch else None,
        torch_cuda=torch.cuda if torch else None,
        companions=companions,
        pins=tuple(pins),
        extensions=dict(_extensions(distributions, pins, torch)),
        companion_cudas={name: found for name, found in cudas.items() if found is not None},
        has_ffmpeg=has_ffmpeg(),
    )


def _pins_of(distribution: Distribution, on_disk: Package) -> Iterator[Pin]:
    for requirement in distribution.requirements_here(lambda name: name in STACK):
        if requirement.specifier:
            yield Pin(distribution.name, canonical(requirement.name), requirement.specifier)
    yield from (Pin(distribution.name, name, SpecifierSet(allowed)) for name, allowed in on_disk.accepts.items())


def _extensions(
    distributions: Mapping[str, Distribution], pins: Sequence[Pin], torch: TorchBuild | None
) -> Iterator[tuple[str, Extension]]:
    folder = package_folder("torch") if torch else None
    torch_libraries = TorchLibraries(folder) if folder else None
    exact = [pin for pin in pins if pin.package == "torch" and _ONE_RELEASE.fullmatch(str(pin.versions))]
    for name, distribution in distributions.items():
        if name in STACK or not (libraries := tuple(linked_libraries(distribution))):
            continue
        # An application's kernels may name no torch, while the application that pins them does.
        users = (
            pin for pin in exact if distributions[pin.owner].requirements().get(name) == f"=={distribution.version}"
        )
        pin = next((pin for pin in exact if pin.owner == name), None) or next(users, None)
        tag = BUILT_FOR.search(distribution.version)
        built_for = Release(int(tag[1]), int(tag[2])) if tag and not tag[3] else None
        built_for = Release.parse(str(pin.versions)[2:]) if pin else built_for
        needed = " ".join(name for elf in filter(None, map(read_elf, libraries)) for name in elf.needed)
        cudas = set(re.findall(r"libcudart\.so\.(\d+)", needed))
        why = ""
        if torch and torch_libraries and needed:
            why = torch_libraries.why_unloadable(list(native_libraries(distribution)), torch, needs_all=False)
        elif torch and built_for and built_for != Release.parse(torch.version):  # only Linux's symbols are read
            why = f"it was built for torch {built_for}"
        yield name, Extension(built_for, int(*cudas) if len(cudas) == 1 else None, pin, why, libraries)


def this_platform() -> str:
    system, processor = "windows" if sys.platform == "win32" else sys.platform, platform.machine().lower()
    return system if processor in ("x86_64", "amd64") else f"{system}-{processor}"
