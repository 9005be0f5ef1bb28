"""A CUDA_HOME for a compiler that came without the rest of a toolkit, as those of NVIDIA's wheels and of conda do."""

import contextlib
import hashlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from gpuguard._machine.cuda_wheels import wheel_libraries

from .libcuda import loaded_libcuda
from .private_cache import private_roots


def home_for(nvcc: Path, root: Path | None = None) -> Path:
    """Its own folder if that is whole. Otherwise one of links, which adds what torch's wheels have."""
    own = nvcc.parent.parent
    is_whole = (own / "include" / "cusparse.h").exists() and any(own.glob("lib*/libcudart.so"))
    is_elsewhere = not (own / "nvvm").exists()  # this nvcc only starts another, which knows its own folders
    root = None if is_whole or is_elsewhere or sys.platform == "win32" else root or next(private_roots(), None)
    if root is None:
        return own
    links = dict(reversed(list(_links(own))))
    home = root / "toolkits" / hashlib.sha256(repr(sorted(links.items())).encode()).hexdigest()[:16]
    for name, target in links.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            (home / name).symlink_to(target)
    return home


def _links(own: Path) -> Iterator[tuple[str, Path]]:
    """Of two of one name the first counts: the compiler's headers, and the libraries that torch has loaded."""
    compiler = next(own.glob("targets/*-linux"), own)
    wheels = list(dict.fromkeys(path.parents[1] for path in wheel_libraries().values() if "nvidia" in path.parts))
    yield from ((name, own / name) for name in ("bin", "nvvm"))
    for part in (compiler, *wheels):
        yield from ((f"include/{path.name}", path) for path in part.glob("include/*"))
    for library in (path for part in (*wheels, compiler) for path in part.glob("lib/lib*")):
        yield f"lib64/{library.name}", library
        yield "lib64/" + re.sub(r"\.so\..*", ".so", library.name), library  # wheels lack the linker's name
    if driver := loaded_libcuda():  # a container often lacks that name for the driver's library too
        yield "lib64/libcuda.so", driver
