"""What the files of a package around torch say of it. Nothing of it is imported."""

import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from gpuguard._compat.architectures import Target
from gpuguard._compat.toolkits import Release, cuda_of
from gpuguard._packages import COMPANIONS, profile_of

from .cuda_wheels import is_findable
from .fatbins import read_targets
from .inventory import Distribution, read_text
from .native_code import TorchLibraries
from .torch_build import TorchBuild

AVCODEC_AHEAD_OF_FFMPEG = 54  # FFmpeg 4 has libavcodec 58, and each major release since has raised both by one


@dataclass(frozen=True)
class Package:
    """The fields after `torch_pin` come from the installed files, and their defaults find no fault."""

    name: str
    version: str
    torch_pin: str = ""  # such as "==2.6.0"
    cuda: Release | None = None  # what it was built for, where its import compares that with torch's
    needs_same_cuda_minor: bool = False
    cuda_builds: tuple[Release, ...] | None = None  # those that it has code for: none in a CPU build
    takes_nearest_cuda: bool = False
    targets: tuple[Target, ...] = ()  # the cards that its kernels are for; only the doctor reads them
    says_it_lacks_cuda: bool = False  # it has no such kernels, and an error in their place
    why_unloadable: str = ""  # why its compiled part does not load
    is_unexamined: bool = False  # it has a compiled part, whose symbols cannot be read on this system
    import_needs: Literal["kernels", "nvcc"] | None = None
    missing_ffmpeg: tuple[int, ...] = ()  # the releases that it can use, when none of them is there
    needs: str = ""  # a companion that it loads and saves through, and does not require
    has_other_means: bool = False  # the guard can do without that
    without_kernels: Literal["repaired", "falls back", "fails"] = "fails"  # under the guard; only the doctor reads it
    accepts: Mapping[str, str] = field(default_factory=dict, hash=False)  # it fails beside other releases of these
    moved_triton_api: str = ""
    first_triton_arch: int = 0  # on older cards it leaves its Triton kernels alone
    nvcc_flags_follow_torch: bool = False  # it passes the flags of torch's CUDA release, whatever nvcc's is
    nvcc_for_sm_12x: Release | None = None  # where it asks for more than the card does
    requirements: Mapping[str, str] = field(default_factory=dict, hash=False)


def read_package(
    name: str, folder: Path | None, distribution: Distribution | None, torch: TorchBuild, libraries: TorchLibraries
) -> Package | None:
    """None: it has nothing to do with torch."""
    requirements, profile = distribution.requirements() if distribution else {}, profile_of(name)
    is_companion = name in COMPANIONS
    if not (is_companion or "files" in profile.parts or requirements.keys() & {"torch", *COMPANIONS}):
        return None
    package = Package(name, distribution.version if distribution else "", requirements=requirements)
    if is_companion or "torch" in requirements:
        if distribution:
            files = distribution.files(".so", ".pyd")
        else:
            files = [*folder.glob("*.so"), *folder.glob("lib/*.so")] if folder else []
        why = "" if profile.imports_without_kernels else libraries.why_unloadable(files, torch, is_companion)
        pin = requirements.get("torch", "") if is_companion or files else ""  # for pure Python it is mere caution
        is_unexamined = bool(files) and sys.platform != "linux"
        package = replace(package, torch_pin=pin, why_unloadable=why, is_unexamined=is_unexamined)
    return with_its_files(package, folder)


def with_its_files(package: Package, folder: Path | None) -> Package:
    """As the package's own `files` module reads them."""
    reader = profile_of(package.name).part("files") if folder and os.path.isdir(folder) else None
    return reader.read(package, folder) if reader else package


def with_build_in(file: Path, package: Package) -> Package:
    """For a file that holds a version such as "0.21.0+cu124"."""
    cuda = cuda_of(text := read_text(file))
    return replace(package, cuda=cuda, cuda_builds=(cuda,) if cuda else () if "+cpu" in text else None)


def with_kernels_in(libraries: Iterable[Path], package: Package) -> Package:
    """For a package that is built from source, and may have been left without its CUDA part."""
    return package if any(map(read_targets, libraries)) else replace(package, cuda_builds=())


def has_ffmpeg(releases: Iterable[int] = range(4, 9)) -> bool:
    pattern = "avcodec-{}.dll" if sys.platform == "win32" else "libavcodec.so.{}"
    names = (pattern.format(release + AVCODEC_AHEAD_OF_FFMPEG) for release in releases)
    return sys.platform == "darwin" or any(map(is_findable, names))
