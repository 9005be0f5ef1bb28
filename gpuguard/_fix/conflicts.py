"""What stands in the way of another torch: CUDA wheels that share its files, and lists that pin the old one."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from gpuguard._compat.builds import Build
from gpuguard._compat.toolkits import Release
from gpuguard._machine.inventory import read_text

from .environment import Package
from .output import CannotChange

# Those of torch's wheels whose library keeps its folder and its file's name from one major CUDA to the next.
_SAME_IN_ALL = ("cudnn", "nccl", "cusparselt", "nvshmem")
_SAME_IN_11_AND_12 = ("curand", "cusolver", "nvtx")
_FIRST_WITH_CUDNN_9 = Release(2, 4)


def colliding_wheels(build: Build, packages: Sequence[Package]) -> tuple[list[str], dict[str, str]]:
    """The wheels to remove, and the packages that need one whose library the new torch's will overwrite.

    The new torch's own wheel is removed too, so that the installer writes its files anew.
    """
    removals, losses = [], {}
    for package in packages:
        found = re.fullmatch(r"nvidia-(.+)-cu(\d+)", package.name)
        if not found or not _collides(package, found[1], int(found[2]), build):
            continue
        users = [each.name for each in packages if package.name in each.requirements and not _is_torchs(each)]
        removals += [*([] if users else [package.name]), f"nvidia-{found[1]}-cu{build.cuda.major}"]
        for user in users:
            losses[user] = f"{user} requires {package.name}, whose library torch {build} replaces with its own."
    return removals, losses


def _is_torchs(package: Package) -> bool:
    return package.name == "torch" or package.name.startswith(("nvidia-", "cuda-toolkit"))


def _collides(package: Package, library: str, major: int, build: Build) -> bool:
    if major == build.cuda.major:
        return False
    if library == "cudnn":
        own = "libcudnn.so.9" if Release.parse(build.release.torch) >= _FIRST_WITH_CUDNN_9 else "libcudnn.so.8"
        return any(os.path.basename(file) == own for file in package.files)
    return library in _SAME_IN_ALL or (library in _SAME_IN_11_AND_12 and {major, build.cuda.major} == {11, 12})


def pinning_files(torch: str, environment: Path) -> Iterator[str]:
    """A warning for each list of requirements, here or beside the environment, that rules the new torch out."""
    folders = dict.fromkeys((Path.cwd(), environment.parent))
    for file in (file for folder in folders for file in sorted(folder.glob("requirements*.txt"))):
        text = read_text(file)
        with contextlib.suppress(InvalidSpecifier):
            pins = [
                SpecifierSet(each) for each in re.findall(r"(?mi)^torch *([<=>~!][^;#\\\n]*?)\s*(?:[;#\\]|--|$)", text)
            ]
            if pins and not any(pin.contains(torch, prereleases=True) for pin in pins):
                if "--hash=" in text:
                    raise CannotChange(f"{file} locks torch{pins[0]} by its hash")
                yield f"{file} asks for torch{pins[0]}, so installing from it again takes this fix back."
