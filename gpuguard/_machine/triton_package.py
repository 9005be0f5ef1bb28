"""How Triton is installed, read without importing it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gpuguard._compat.toolkits import Release

from .binaries import is_damaged, linker_version
from .inventory import read_text
from .packages import installed_version, module_file, package_folder, required_versions

TRITONS = ("triton", "triton-windows", "pytorch-triton")


@dataclass(frozen=True)
class TritonPackage:
    version: str | None = None  # of what `import triton` finds; None: it finds no whole Triton
    distributions: Mapping[str, str] = field(default_factory=dict, hash=False)  # all that claim its folder
    impostor: Path | None = None  # what `import triton` finds instead
    torch_asks_for: str = ""  # on Linux, such as "==3.4.0"
    damaged_library: Path | None = None
    linked_by: Release | None = None  # MSVC's release, on Windows
    takes_long_paths: bool = False
    lacks_setuptools: bool = False  # up to 3.2 it imports that, and does not require it


def read_triton_package() -> TritonPackage:
    distributions = {name: version for name in TRITONS if (version := installed_version(name))}
    pin = required_versions("torch", "triton") or required_versions("torch", "pytorch-triton")
    asks_for, folder = str(pin or ""), package_folder("triton")
    found = folder and re.search(r"__version__ = ['\"](\d+\.\d+.*?)['\"]", read_text(folder / "__init__.py"))
    if not folder or not found:
        return TritonPackage(None, distributions, folder or module_file("triton"), asks_for)
    libraries = [path for path in folder.glob("_C/libtriton.*") if path.suffix in (".so", ".pyd")]
    library = libraries[0] if libraries else folder / "_C" / "libtriton"
    return TritonPackage(
        found[1],
        distributions,
        torch_asks_for=asks_for,
        damaged_library=library if is_damaged(library) else None,
        linked_by=linker_version(library),
        takes_long_paths="normalize_path" in read_text(folder / "runtime" / "cache.py"),
        lacks_setuptools="\nimport setuptools" in read_text(folder / "runtime" / "build.py")
        and not package_folder("setuptools"),
    )
