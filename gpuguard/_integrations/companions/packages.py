"""What the files of a package around torch say of it. Nothing of it is imported."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpuguard._compat.architectures import Target
from gpuguard._compat.companions import cuda_of
from gpuguard._compat.toolkits import Release
from gpuguard._machine.companion_files import cuda_releases, has_ffmpeg, torchao_allowed
from gpuguard._machine.inventory import Distribution, read_text
from gpuguard._machine.native_code import TorchLibraries
from gpuguard._machine.torch_build import TorchBuild

from . import COMPANIONS

_TORCH_FAMILY = {"torch", *COMPANIONS}
_IMPORTS_WITHOUT_NATIVE_CODE = ("torchao", "xformers", "bitsandbytes")


@dataclass(frozen=True)
class Package:
    """The fields after `torch_pin` come from the installed files, and their defaults find no fault."""

    name: str
    version: str
    torch_pin: str = ""  # such as "==2.6.0"
    cuda: Release | None = None  # what it was built for
    is_cpu_build: bool = False
    targets: tuple[Target, ...] = ()  # the cards that its kernels are for; only the doctor reads them
    needs_same_cuda_minor: bool = False
    why_unloadable: str = ""  # why its compiled part does not load
    is_unexamined: bool = False  # it has a compiled part, whose symbols cannot be read on this system
    cuda_builds: tuple[Release, ...] | None = None  # bitsandbytes has a library for each CUDA release
    takes_nearest_cuda: bool = False
    missing_ffmpeg: tuple[int, ...] = ()  # the releases that it can use, when none of them is there
    uses_torchcodec: bool = False
    moved_triton_api: str = ""
    torchao_allowed: str = ""  # in a library that fails beside any other torchao, such as ">=0.16.0"
    nvcc_flags_follow_torch: bool = False  # it passes the flags of torch's CUDA release, whatever nvcc's is
    nvcc_for_sm_12x: Release | None = None  # where it asks for more than the card does
    requirements: Mapping[str, str] = field(default_factory=dict, hash=False)


def read_package(
    name: str, folder: Path | None, distribution: Distribution | None, torch: TorchBuild, libraries: TorchLibraries
) -> Package | None:
    """None: it has nothing to do with torch."""
    requirements = distribution.requirements() if distribution else {}
    if name not in (*COMPANIONS, *_READERS, "deepspeed") and not requirements.keys() & _TORCH_FAMILY:
        return None
    package = Package(name, distribution.version if distribution else "", requirements=requirements)
    if name in COMPANIONS or "torch" in requirements:
        if distribution:
            files = distribution.files(".so", ".pyd")
        else:
            files = [*folder.glob("*.so"), *folder.glob("lib/*.so")] if folder else []
        is_pin_binding = name in COMPANIONS or bool(files)  # for pure Python it is mere caution
        why = "" if name in _IMPORTS_WITHOUT_NATIVE_CODE else libraries.why_unloadable(files, torch, name in COMPANIONS)
        pin = requirements.get("torch", "") if is_pin_binding else ""
        package = replace(
            package, torch_pin=pin, why_unloadable=why, is_unexamined=bool(files) and sys.platform != "linux"
        )
    reader = _READERS.get(name)
    return reader(package, folder) if reader and folder else package


def _read_vision_or_audio(package: Package, folder: Path) -> Package:
    return replace(
        package,
        cuda=cuda_of(read_text(folder / "version.py")),
        is_cpu_build=cuda_releases(package.name, folder) == (),
        needs_same_cuda_minor="ta_version != t_version" in read_text(folder / "_extension" / "utils.py"),
        uses_torchcodec="return load_with_torchcodec(" in read_text(folder / "__init__.py"),
    )


def _read_torchcodec(package: Package, folder: Path) -> Package:
    names = " ".join(os.listdir(folder))
    releases = sorted({int(number) for number in re.findall(r"libtorchcodec(?:_core|_decoder)?(\d+)\.", names)})
    return package if has_ffmpeg(releases) else replace(package, missing_ffmpeg=tuple(releases))


def _read_bitsandbytes(package: Package, folder: Path) -> Package:
    kernel = read_text(folder / "triton" / "int8_matmul_mixed_dequantize.py")
    return replace(
        package,
        cuda_builds=cuda_releases(package.name, folder),
        takes_nearest_cuda="_find_cuda_libs" in read_text(folder / "cextension.py"),
        moved_triton_api="triton.ops" if "from triton.ops." in kernel else "",
    )


def _read_xformers(package: Package, folder: Path) -> Package:
    source = read_text(folder / "triton" / "vararg_kernel.py")
    assigns_src = ".src = " in source and "_unsafe_update_src" not in source
    return replace(package, moved_triton_api="JITFunction.src" if assigns_src else "")


def _read_torchao_user(package: Package, folder: Path) -> Package:
    return replace(package, torchao_allowed=torchao_allowed(package.name, folder))


def _read_flashinfer(package: Package, folder: Path) -> Package:
    flags = read_text(folder / "jit" / "cpp_ext.py")
    least = re.search(r"SM 12\.x requires CUDA >= (\d+\.\d+)", read_text(folder / "compilation_context.py"))
    return replace(
        package,
        nvcc_flags_follow_torch="-static-global-template-stub" in flags and '"--version"' not in flags,
        nvcc_for_sm_12x=Release.parse(least[1]) if least else None,
    )


_READERS = {
    "flashinfer-python": _read_flashinfer,
    "torchvision": _read_vision_or_audio,
    "torchaudio": _read_vision_or_audio,
    "torchcodec": _read_torchcodec,
    "bitsandbytes": _read_bitsandbytes,
    "xformers": _read_xformers,
    "peft": _read_torchao_user,
    "diffusers": _read_torchao_user,
}
