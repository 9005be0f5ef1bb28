"""The CUDA libraries that the environment puts ahead of those that torch and the driver bring."""

import os
import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from gpuguard._compat.toolkits import Release

from .cuda_wheels import differs, libraries_in, search_path
from .inventory import read_text

# These find each other by name at run time, and so through the library path.
_SHARED = re.compile(r"lib(cudnn\w*|cublas(Lt)?|cusparse|nvJitLink|nccl)\.so\.\d+|cudnn\w*\.dll")


@dataclass(frozen=True)
class LibraryFolder:
    entry: str  # as LD_LIBRARY_PATH, or PATH on Windows, spells it
    shadows: tuple[str, ...] = ()  # its libraries that differ from torch's of the same name
    libcuda: PurePath | None = None  # the file that its libcuda.so.1 leads to


@dataclass(frozen=True)
class Libraries:
    path: tuple[LibraryFolder, ...] = ()
    is_wsl: bool = False
    cuda_path: PurePath | None = None
    cuda_path_release: Release | None = None
    ptxas_variables: Mapping[str, str] = field(default_factory=dict, hash=False)


def read_libraries(torch_folder: Path | None) -> Libraries:
    entries = search_path()
    folders = [*torch_folder.parent.glob("nvidia/*/lib"), torch_folder / "lib"] if torch_folder and entries else []
    shared = {name: library for name, library in libraries_in(folders).items() if _SHARED.fullmatch(name)}
    toolkit = Path(setting) if (setting := os.environ.get("CUDA_PATH")) else None
    release = toolkit and re.search(r"#define CUDA_VERSION (\d+)", read_text(toolkit / "include" / "cuda.h"))
    return Libraries(
        tuple(_read_folder(entry, shared) for entry in entries),
        "microsoft" in platform.release().lower(),
        toolkit,
        Release(*divmod(int(release[1]) // 10, 100)) if release else None,
        {name: value for name, value in os.environ.items() if name.startswith("TRITON_PTXAS") and value},
    )


def _read_folder(entry: str, shared: Mapping[str, Path]) -> LibraryFolder:
    differing = (
        name for name, other in libraries_in([entry]).items() if name in shared and differs(shared[name], other)
    )
    libcuda = Path(entry, "libcuda.so.1")
    return LibraryFolder(entry, tuple(sorted(differing)), libcuda.resolve() if os.path.exists(libcuda) else None)
