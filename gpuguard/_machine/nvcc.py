"""The CUDA toolkit with which packages build their kernels at run time, and the host compiler that it would call."""

import os
import re
import sys
from pathlib import Path, PurePath
from typing import NamedTuple

from gpuguard._compat.toolkits import Release

from . import programs
from .inventory import read_text
from .toolkits import nvidias_folders, toolkit_folders, wheel_toolkits

_SECONDS = 20
_FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")


class HostCompiler(NamedTuple):
    name: str  # "gcc" or "MSVC"
    version: int  # gcc's major release, or _MSC_VER
    newest_accepted: int


class Nvcc(NamedTuple):
    path: PurePath
    cuda: Release | None  # None: it is not there, or does not run
    variable: str = ""  # the one that names its toolkit
    host: HostCompiler | None = None  # None: unknown, or the user has told nvcc to take any


def nvcc_in(home: Path) -> Path:
    return home / "bin" / programs.executable("nvcc")


def find_nvcc() -> tuple[Path, str] | None:
    """Where torch's cpp_extension and the packages that imitate it look, and the variable that sends them there."""
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if home := os.environ.get(variable):
            return nvcc_in(Path(home)), variable
    usual = map(nvcc_in, nvidias_folders() if sys.platform == "win32" else [Path("/usr/local/cuda")])
    found = programs.on_path("nvcc") or next(filter(os.path.exists, usual), None)
    return (found, "") if found else None


def installed_toolkits() -> list[Nvcc]:
    """Each nvcc that runs: the user's, conda's, the system's, and those that came as wheels."""
    homes = (*toolkit_folders(), *wheel_toolkits())
    on_path = programs.on_path("nvcc")  # it comes last, since it may be a script that starts one of the others
    paths = (*map(nvcc_in, homes), *([on_path.resolve()] if on_path else []))
    distinct = {path.resolve(): path for path in paths if os.path.exists(path)}
    return [Nvcc(path, cuda) for path in distinct.values() if (cuda := release_of(path))]


def release_of(nvcc: Path) -> Release | None:
    answer = programs.run([nvcc, "--version"], _SECONDS).output if nvcc.is_absolute() else ""
    return Release.parse(found[1]) if (found := re.search(r"release (\d+\.\d+)", answer)) else None


def read_nvcc() -> Nvcc | None:
    if not (found := find_nvcc()):
        return None
    path, variable = found
    cuda = release_of(path)
    return Nvcc(path, cuda, variable, cuda and _host_compiler(path, cuda))


def _host_compiler(nvcc: Path, cuda: Release) -> HostCompiler | None:
    """The limit is the one that the toolkit's own header enforces."""
    if any("allow-unsupported-compiler" in os.environ.get(variable, "") for variable in _FLAG_VARIABLES):
        return None
    homes = (nvcc.parent.parent, nvcc.resolve().parent.parent, Path(f"/usr/local/cuda-{cuda}"))
    headers = (
        home / folder / "crt/host_config.h" for home in homes for folder in ("include", "targets/x86_64-linux/include")
    )
    header = next(filter(None, map(read_text, headers)), "")
    if sys.platform == "win32":
        limit = re.search(r"#if _MSC_VER < \d+ \|\| _MSC_VER >= (\d+)", header)
        toolset = re.search(r"(?i)MSVC[\\/]14\.(\d\d)", str(programs.on_path("cl") or ""))
        return HostCompiler("MSVC", 1900 + int(toolset[1]), int(limit[1]) - 1) if limit and toolset else None
    limit = re.search(r"#if __GNUC__ > (\d+)", header)
    named = os.environ.get("CC") or os.environ.get("NVCC_CCBIN") or "gcc"  # torch passes CC as -ccbin
    compiler = Path(named) if os.path.isabs(named) else None if os.path.dirname(named) else programs.on_path(named)
    if not limit or compiler is None or "clang" in compiler.resolve().name:
        return None
    version = re.match(r"\d+", programs.run([compiler, "-dumpversion"], _SECONDS).output)
    return HostCompiler("gcc", int(version[0]), int(limit[1])) if version else None
