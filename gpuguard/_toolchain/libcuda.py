"""Offering the linker the driver's library under the names that builds ask for."""

import contextlib
import ctypes
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from gpuguard._machine import programs

from .private_cache import private_roots

NAMES = ("libcuda.so", "libcuda.so.1")
_LINK_SECONDS = 60


class _SymbolInfo(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char_p), ("others", ctypes.c_void_p * 3))  # Dl_info


def loaded_libcuda() -> Path | None:
    """The file that the loader gives torch. With none, there is no driver, and nothing to repair."""
    try:
        function, info = ctypes.CDLL("libcuda.so.1").cuInit, _SymbolInfo()
        if not ctypes.CDLL(None).dladdr(function, ctypes.byref(info)):
            return None
    except (OSError, AttributeError):
        return None
    path = Path(os.fsdecode(info.file)).resolve()
    return None if path.parent.name == "stubs" else path


def folder_of_links(library: Path) -> Path | None:
    for root in private_roots():
        folder = root / f"libcuda-{hashlib.sha256(bytes(library)).hexdigest()[:12]}"
        with contextlib.suppress(OSError):
            folder.mkdir(exist_ok=True)
            for name in NAMES:
                with contextlib.suppress(FileExistsError):
                    (folder / name).symlink_to(library)
            return folder
    return None


@functools.cache
def why_link_fails(library: Path, name: str, folders: Sequence[str]) -> str | None:
    """What the linker says if `name` does not lead to a libcuda. It has folders of its own, so only it can tell."""
    file = name if name in NAMES else NAMES[0]
    first = next((path for folder in folders if os.path.exists(path := os.path.join(folder, file))), None)
    compiler = os.environ.get("CC") or programs.on_path("gcc") or programs.on_path("clang")
    if (first and os.path.samefile(first, library)) or not compiler or not shutil.which(compiler):
        return None
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "trial.c")
        source.write_text("int cuInit(unsigned);\nint trial(void) { return cuInit(0); }\n")
        flags = ["-shared", "-fPIC", "-Wl,-z,defs", "-o", f"{source}.so", *(f"-L{folder}" for folder in folders)]
        linked = programs.run([compiler, source, *flags, f"-l:{file}"], _LINK_SECONDS)
    complaints = (line for line in linked.output.splitlines() if "libcuda" in line or "cuInit" in line)
    return next(complaints, None) if linked.status else None
