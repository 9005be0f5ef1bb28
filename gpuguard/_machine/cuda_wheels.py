"""The CUDA libraries that wheels bring, and whether the loader would find them or others in their place."""

import contextlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from .elf import Elf, read_elf
from .inventory import read_text

CUDA_LIBRARY = re.compile(
    r"(?i)(lib)?(cu(dart|blas|dnn|fft|file|pti|rand|solver|sparse)|nv(rtc|JitLink|jpeg|shmem)|nccl|npp)[\w-]*"
    r"(\.so(\.\d+)+|\.dll)"
)
_WHEEL_FOLDERS = (
    ("torch/lib", "nvidia/*/bin", "nvidia/*/bin/x86_64") if os.name == "nt" else ("nvidia/*/lib", "torch/lib")
)
_SYSTEM_FOLDERS = ("/lib", "/lib64", "/usr/lib", "/usr/lib64")


class Shadowed(NamedTuple):
    """One of torch's CUDA libraries, in whose place the loader would take one that does not fit."""

    own: Path
    other: Path
    why: str


def search_path() -> list[str]:
    variable = "PATH" if sys.platform == "win32" else "LD_LIBRARY_PATH"
    return [entry for entry in os.environ.get(variable, "").split(os.pathsep) if entry]


def libraries_in(folders: Iterable[str | Path]) -> dict[str, Path]:
    """The CUDA libraries by name; of several, the first."""
    found: dict[str, Path] = {}
    for folder in folders:
        with contextlib.suppress(OSError):
            for name in filter(CUDA_LIBRARY.fullmatch, os.listdir(folder)):
                if name not in found and os.path.isfile(os.path.join(folder, name)):
                    found[name] = Path(folder, name)
    return found


def wheel_libraries() -> dict[str, Path]:
    sites = [Path(entry) for entry in sys.path if isinstance(entry, str) and os.path.isabs(entry)]
    return libraries_in(folder for site in sites for pattern in _WHEEL_FOLDERS for folder in sorted(site.glob(pattern)))


def is_findable(name: str, folders: Iterable[Path] = ()) -> bool:
    """Whether a library can be loaded by its bare name, from these folders or those that the system searches."""
    if sys.platform == "win32":
        usual = [sys.base_exec_prefix, os.path.join(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32")]
    else:
        usual = [os.path.join(sys.base_prefix, "lib"), *_SYSTEM_FOLDERS]  # conda's Python searches its own lib
        with contextlib.suppress(OSError):
            if f"/{name}\0".encode() in Path("/etc/ld.so.cache").read_bytes():
                return True
    return any(os.path.isfile(os.path.join(folder, name)) for folder in (*map(str, folders), *search_path(), *usual))


def find_shadowed(torch: Path) -> list[Shadowed]:
    """What LD_LIBRARY_PATH would spoil. Another version that is complete, and replaces a whole library, is no fault."""
    others = libraries_in(search_path()) if sys.platform == "linux" else {}
    main = read_elf(torch / "lib" / "libtorch_cuda.so") if others else None
    if main is None:
        return []
    own = libraries_in([*main.folders, torch / "lib"])
    settled = _settled_by_torch(torch, main) & own.keys()
    found: dict[str, Shadowed] = {}
    for user, library in _dependencies(main, own):
        name, other = library.name, others.get(library.name)
        if other and user.yields_to_library_path and name not in settled and differs(library, other):
            is_mixed = user is not main and (user.path.name in settled or user.path.name not in others)
            if why := _why_unfit(user, library, other, is_mixed):
                found.setdefault(name, Shadowed(library, other, why))
    return list(found.values())


def _settled_by_torch(torch: Path, main: Elf) -> set[str]:
    """The libraries that torch makes sure of itself: through its RPATH, and from 2.6 by loading some beforehand."""
    settled = set() if main.yields_to_library_path else set(main.needed)
    source = read_text(torch / "__init__.py")
    if "/proc/self/maps" in source:
        settled |= {f"lib{name}.so.{major}" for name in ("nvJitLink", "nvrtc") for major in (12, 13)}
    if "_preload_cuda_deps()" in source and "libcublasLt" not in source:  # cuBLAS, loaded alone, finds its own way
        settled = {name for name in settled if not name.startswith("libcublasLt")}
    return settled


def _dependencies(main: Elf, own: dict[str, Path]) -> Iterator[tuple[Elf, Path]]:
    """Each of torch's libraries, with each CUDA library that it links to or opens later."""
    users, seen = [main], set()
    for user in users:
        near = {**libraries_in(user.folders), **own}
        opened = [name for name in near if name.startswith("libcudnn_")] if "libcudnn.so" in user.path.name else []
        for name in filter(near.__contains__, (*user.needed, *opened)):
            yield user, near[name]
            if name not in seen and (library := read_elf(near[name])):
                seen.add(name)
                users.append(library)


def _why_unfit(user: Elf, own: Path, other: Path, is_mixed: bool) -> str | None:
    if is_mixed and _family(own) == _family(user.path):
        return f"is part of another {_family(own)} than the wheel's {user.path.name}"
    if own.name.startswith("libcudnn.so") and () < _file_version(other)[:2] < _wheel_version(own)[:2]:
        return "is older than the cuDNN that torch was built with"
    theirs, ours = read_elf(other), read_elf(own)
    if theirs and ours:
        lacking = (symbol for symbol in user.undefined() if ours.defines(symbol) and not theirs.defines(symbol))
        if symbol := next(lacking, None):
            return f"lacks {symbol}, which {user.path.name} needs"
    return None


def _family(library: Path) -> str:
    """The parts of these two work only with each other's very version."""
    return {"libcudnn": "cuDNN", "libcubla": "cuBLAS"}.get(library.name[:8], library.name)


def differs(own: Path, other: Path) -> bool:
    version = _file_version(other)
    is_same_release = len(version) > 2 and _wheel_version(own)[: len(version)] == version
    return not is_same_release and own.stat().st_size != other.stat().st_size


def _file_version(library: Path) -> tuple[int, ...]:
    """A toolkit's libcudnn.so.9 is a link to libcudnn.so.9.1.0."""
    numbers = tuple(map(int, re.findall(r"\d+", library.resolve().name.partition(".so.")[2])))
    return numbers if len(numbers) > 1 else ()


def _wheel_version(library: Path) -> tuple[int, ...]:
    site = Path(os.path.normpath(library.parent / "../../.."))
    for record in site.glob(f"nvidia_{_family(library).lower()}*.dist-info"):
        return tuple(map(int, re.findall(r"\d+", record.stem.partition("-")[2])))
    return ()


def unreachable_nvrtc_builtins(torch: Path) -> Path | None:
    """The wheel of NVRTC 13.0 cannot find its other half, and torch loads that for it only from 2.10."""
    builtins = torch.parent / "nvidia" / "cu13" / "lib" / "libnvrtc-builtins.so.13.0"
    if not builtins.exists() or is_findable(builtins.name):
        return None
    nvrtc = read_elf(builtins.with_name("libnvrtc.so.13"))
    source = read_text(torch / "__init__.py")
    return builtins if nvrtc and not nvrtc.folders and "nvrtc-builtins" not in source else None
