"""Pure rules: whether a package fits torch. The doctor and the guard share them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from gpuguard._compat.architectures import covers
from gpuguard._compat.companions import release_misfit
from gpuguard._machine.companions import Package
from gpuguard._machine.torch_build import TorchBuild
from gpuguard._packages import COMPANIONS, profile_of

if TYPE_CHECKING:
    from gpuguard._machine.gpus import Gpu

LACKS_ARCH, UNBUILT = "extension-lacks-gpu-arch", "extension-built-without-cuda"


class Misfit(NamedTuple):
    """A fault without its fix, which takes the catalogue to word."""

    code: str
    package: Package
    summary: str
    detail: str = ""
    lacks_ffmpeg: bool = False
    is_predicted: bool = True  # the doctor finds it too, and so `gpuguard fix` can repair it


def find_misfit(package: Package, torch: TorchBuild) -> Misfit | None:
    """Why importing the package is expected to fail."""
    name = _title(package)
    code = profile_of(package.name).misfit_code or "extension-abi-mismatch"
    why = release_misfit(package.name, package.version, torch.version, _specifiers(package.torch_pin))
    if why and (package.name in COMPANIONS or package.why_unloadable or package.is_unexamined):
        return Misfit(code, package, why, package.why_unloadable)
    if package.cuda and torch.cuda:
        digits = 2 if package.needs_same_cuda_minor else 1
        if package.cuda[:digits] != torch.cuda[:digits]:
            return Misfit(code, package, f"{name} was built for CUDA {package.cuda}, and torch for {torch.cuda}.")
    if package.why_unloadable:
        return Misfit(code, package, f"{name} does not load beside torch {torch.version}.", package.why_unloadable)
    if package.missing_ffmpeg:
        releases = f"{package.missing_ffmpeg[0]} to {package.missing_ffmpeg[-1]}"
        summary = f"{name} needs the shared libraries of FFmpeg {releases}, and none is installed."
        return Misfit(profile_of(package.name).missing_code, package, summary, lacks_ffmpeg=True)
    return None


def find_missing_cuda_build(package: Package, torch: TorchBuild) -> Misfit | None:
    """For a package that fails on the card without its kernels."""
    builds, cuda = package.cuda_builds, torch.cuda
    if cuda and package.says_it_lacks_cuda:
        return lack_of_cuda(package)
    if builds is None or cuda is None or cuda in builds or not profile_of(package.name).kernels:
        return None
    if package.takes_nearest_cuda and any(build.major == cuda.major for build in builds):
        return None
    lack = f"{_title(package)} has no library for CUDA {cuda}, which torch {torch.version} uses."
    return Misfit("extension-abi-mismatch", package, lack) if builds else lack_of_cuda(package)


def lack_of_cuda(package: Package) -> Misfit:
    """A companion is then a published CPU wheel, and any other package a build that found no toolkit."""
    code = "extension-abi-mismatch" if package.name in COMPANIONS else UNBUILT
    return Misfit(code, package, f"{_title(package)} is built without CUDA, so it has no kernels for the card.")


def lack_of_arch(package: Package, card: str) -> Misfit:
    summary = f"{_title(package)} has no code for {card}."
    return Misfit(LACKS_ARCH, package, summary, f"built for {' '.join(map(str, package.targets))}")


def _title(package: Package) -> str:
    return f"{package.name} {package.version}".strip()


def find_missing_kernels(package: Package, torch: TorchBuild, gpus: Iterable[Gpu]) -> Misfit | None:
    if misfit := find_missing_cuda_build(package, torch):
        return misfit
    lacking = next((gpu for gpu in gpus if package.targets and not covers(package.targets, gpu.arch, torch.cuda)), None)
    return lack_of_arch(package, str(lacking)) if lacking else None


def find_rejection(library: Package, package: Package) -> Misfit | None:
    """A package that can be imported, but beside which this library fails."""
    name, allowed = package.name, library.accepts.get(package.name)
    release = re.match(r"\d+(\.\d+)*", package.version)
    if not allowed or not release or release[0] in _specifiers(allowed):
        return None
    summary = (
        f"{library.name} {library.version} fails beside {name} {package.version}, and needs {name}{allowed} or none."
    )
    return Misfit(profile_of(name).misfit_code, package, summary)


def missing_need(package: Package) -> Misfit:
    summary = f"{package.name} {package.version} loads and saves through {package.needs}, which is not installed."
    return Misfit(profile_of(package.needs).missing_code, Package(package.needs, ""), summary)


def moved_api(package: Package, triton: str) -> Misfit:
    verb = "imports" if package.moved_triton_api == "triton.ops" else "assigns"
    summary = f"{package.name} {package.version} {verb} {package.moved_triton_api}, which Triton {triton} has removed."
    return Misfit("triton-version-mismatch", package, summary)


def _specifiers(text: str) -> SpecifierSet:
    try:
        return SpecifierSet(text)
    except InvalidSpecifier:
        return SpecifierSet()
