"""Whether a package's compiled libraries would load beside the installed torch."""

import contextlib
import functools
import mmap
import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from .binaries import imported_dlls, is_damaged
from .cuda_wheels import is_findable, wheel_libraries
from .elf import Elf, read_elf
from .torch_build import TorchBuild

_TORCH_LIBRARY = re.compile(r"lib(c10(_cuda|_hip)?|torch(_cpu|_python|_cuda(_cu|_cpp)?|_hip)?)\.so")
_TORCH_SYMBOL = re.compile(r"_Z(T[ISV])?(NK?R?)?(2at|3c10|5torch|6caffe2)|aoti_torch_|torch_|THP")
_VARIANT_WORDS = re.compile(r"\d+|cpu|cuda|cu(?=\d)|rocm|hip")
_TORCH_DLLS = {"c10.dll", "c10_cuda.dll", "torch_cpu.dll", "torch_cuda.dll", "torch_python.dll"}


def links_torch(library: Path) -> bool:
    if elf := read_elf(library):
        return any(map(_TORCH_LIBRARY.fullmatch, elf.needed))
    if (dlls := imported_dlls(library)) is not None:
        return not _TORCH_DLLS.isdisjoint(dlls)
    try:  # without a table of sections, or on macOS: the names that a library needs are near its start
        with library.open("rb") as file:
            return b"libc10." in file.read(1 << 20)
    except OSError:
        return False


def says_it_lacks_cuda(library: Path) -> bool:
    """Whether it holds the error that a build without a toolkit raises in place of each launch."""
    with (
        contextlib.suppress(OSError, ValueError),
        library.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image,
    ):
        return any(image.find(b"ot compiled with %s support" % word, 0) >= 0 for word in (b"CUDA", b"GPU"))
    return False


def variants_of_each(libraries: Iterable[Path]) -> list[list[Path]]:
    """Libraries whose paths differ only in numbers, or in the device that they name, stand for one another."""
    groups: dict[str, list[Path]] = {}
    for path in libraries:
        groups.setdefault(_VARIANT_WORDS.sub("", str(path)), []).append(path)
    return list(groups.values())


class TorchLibraries:
    """torch's own libraries, with each symbol looked up once."""

    def __init__(self, torch_folder: Path) -> None:
        self._folder = torch_folder / "lib"
        self._defined: set[str] = set()

    @functools.cached_property
    def _libraries(self) -> list[Elf]:
        paths = sorted(path for path in self._folder.glob("lib*.so") if _TORCH_LIBRARY.fullmatch(path.name))
        return list(filter(None, map(read_elf, paths)))

    def why_unloadable(self, files: Sequence[Path], torch: TorchBuild, needs_all: bool) -> str:
        """Unless `needs_all`, one sound variant of each library will do: some packages ship one for each torch."""
        libraries = {path: read_elf(path) for path in files if path.exists()}
        if needs_all and (damaged := next((p for p, elf in libraries.items() if not elf and is_damaged(p)), None)):
            return f"{damaged.name} is damaged"
        own = list(filter(None, libraries.values()))
        linked = {elf.path: elf for elf in own if any(map(_TORCH_LIBRARY.fullmatch, elf.needed)) and self._libraries}
        for variants in [[path] for path in linked] if needs_all else variants_of_each(linked):
            reasons = (self._why_unloadable(linked[path], own, torch) for path in variants)
            if (first := next(reasons)) and all(reasons):
                return first
        return ""

    def _why_unloadable(self, library: Elf, siblings: Sequence[Elf], torch: TorchBuild) -> str:
        name = library.path.name
        for needed in library.needed:
            if _TORCH_LIBRARY.fullmatch(needed) and not (self._folder / needed).exists():
                return f"{name} needs {needed}, which this build of torch lacks"
            is_other_runtime = needed.startswith("libcudart.so.") and needed != f"libcudart.so.{(torch.cuda or [0])[0]}"
            if is_other_runtime and not is_findable(needed, library.folders) and needed not in wheel_libraries():
                return f"{name} needs {needed}, the runtime of another CUDA release"
        if library.newest_glibc() > _glibc():
            return f"{name} needs glibc 2.{library.newest_glibc()}, and this system has 2.{_glibc()}"
        for symbol in filter(_TORCH_SYMBOL.match, library.undefined()):
            if symbol not in self._defined:
                if any(each.defines(symbol) for each in self._libraries):
                    self._defined.add(symbol)
                elif not any(each.defines(symbol) for each in siblings):
                    return f"{name} needs the symbol {symbol}, which this torch lacks"
        return ""


def _glibc() -> int:
    """Its minor release; on another C library, more than any."""
    if sys.platform == "linux" and "CS_GNU_LIBC_VERSION" in os.confstr_names:
        if found := re.match(r"glibc 2\.(\d+)", os.confstr("CS_GNU_LIBC_VERSION") or ""):
            return int(found[1])
    return sys.maxsize
