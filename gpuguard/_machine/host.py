"""What Triton and Inductor need of the computer itself: compilers, Python's headers, and room for their paths."""

import getpass
import os
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from gpuguard._compat.toolkits import Release

from .binaries import file_version
from .packages import package_folder
from .programs import on_path, run

VC_RUNTIME = ("msvcp140.dll", "vcruntime140.dll", "vcruntime140_1.dll")
_VCVARS = "VC/Auxiliary/Build/vcvars64.bat"
_LOCATOR_SECONDS = 20


@dataclass(frozen=True)
class Compiler:
    path: PurePath | None = None
    named: str = ""  # the value of CC or CXX


@dataclass(frozen=True)
class Dll:
    path: PurePath
    version: Release | None


@dataclass(frozen=True)
class Windows:
    has_long_paths: bool
    cache_root: PurePath  # where Inductor has Triton write its kernels
    system_folder: PurePath
    vc_runtime: Mapping[str, Dll | None] = field(hash=False)  # the copies that Python would load
    vcvars: PurePath | None = None  # an installed MSVC's vcvars64.bat


@dataclass(frozen=True)
class Host:
    c: Compiler  # for Triton's launcher
    cxx: Compiler  # for Inductor's CPU kernels
    python: Release
    python_home: PurePath
    python_lacks: tuple[str, ...] = ()  # "include", "libs"
    windows: Windows | None = None
    unusable_caches: Mapping[str, PurePath] = field(default_factory=dict, hash=False)  # by their variables


def read_host() -> Host:
    windows = _read_windows()
    if windows:
        triton = package_folder("triton")
        bundled = [path for path in [triton / "runtime/tcc/tcc.exe"] if path.is_file()] if triton else []
        c, cxx = _compiler("CC", [*bundled, "cl", "gcc", "clang"]), _compiler("CXX", ["cl"])
    else:
        c, cxx = _compiler("CC", ["gcc", "clang"]), _compiler("CXX", ["clang++" if sys.platform == "darwin" else "g++"])
    unusable = {variable: folder for variable, folder in _caches().items() if not _is_usable(folder)}
    return Host(c, cxx, Release(*sys.version_info[:2]), Path(sys.base_exec_prefix), _python_lacks(), windows, unusable)


def _compiler(variable: str, usual: Iterable[str | Path]) -> Compiler:
    named = os.environ.get(variable, "")
    return Compiler(next(filter(None, map(_find, [named] if named else usual)), None), named)


def _find(program: str | Path) -> Path | None:
    if os.path.dirname(program):
        return Path(program) if os.path.isfile(program) else None
    return on_path(str(program).removesuffix(".exe"))


def _python_lacks() -> tuple[str, ...]:
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # as Triton does, for Debian
    homes = (sys.exec_prefix, sys.base_exec_prefix, os.path.dirname(sys.executable))
    has = {
        "include": Path(sysconfig.get_path("include", scheme), "Python.h").exists(),
        "libs": sys.platform != "win32" or any(any(Path(home, "libs").glob("python3*.lib")) for home in homes),
    }
    return tuple(name for name, is_there in has.items() if not is_there)


def _read_windows() -> Windows | None:
    if sys.platform != "win32":
        return None
    system = Path(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32")
    folders = (Path(sys.base_exec_prefix), system)  # a virtual environment's python.exe only starts the real one
    copies = {name: [folder / name for folder in folders if (folder / name).is_file()] for name in VC_RUNTIME}
    runtime = {name: Dll(paths[0], file_version(paths[0])) if paths else None for name, paths in copies.items()}
    return Windows(has_long_paths(), _cache_root(), system, runtime, find_vcvars())


def has_long_paths() -> bool:
    if sys.platform == "win32":
        import winreg

        try:
            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"SYSTEM\CurrentControlSet\Control\FileSystem") as key:
                return bool(winreg.QueryValueEx(key, "LongPathsEnabled")[0])
        except OSError:
            return False
    return True


def _caches() -> dict[str, Path]:
    try:
        user = getpass.getuser()
    except (OSError, ImportError):
        user = "unknown_user"
    usual = {
        "TRITON_CACHE_DIR": Path(os.environ.get("TRITON_HOME") or os.path.expanduser("~"), ".triton", "cache"),
        "TORCHINDUCTOR_CACHE_DIR": Path(tempfile.gettempdir(), f"torchinductor_{user}"),
    }
    return {variable: Path(os.environ.get(variable) or folder).absolute() for variable, folder in usual.items()}


def _is_usable(cache: Path) -> bool:
    nearest = next((folder for folder in (cache, *cache.parents) if os.path.exists(folder)), None)
    return nearest is not None and why_unusable(nearest) is None


def why_unusable(folder: str | Path) -> str | None:
    """What stops an existing folder from holding compiled modules."""
    if not os.path.isdir(folder):
        return "it is not a folder"
    if not os.access(folder, os.W_OK | os.X_OK):
        return "it is read-only"
    if sys.platform == "linux" and os.statvfs(folder).f_flag & os.ST_NOEXEC:
        return "it is mounted noexec"
    return None


def _cache_root() -> Path:
    if os.environ.get("TRITON_CACHE_DIR"):
        return _caches()["TRITON_CACHE_DIR"]
    return _caches()["TORCHINDUCTOR_CACHE_DIR"] / "triton" / "0"


def find_vcvars() -> Path | None:
    """Visual Studio's own locator also knows the installations outside Program Files."""
    locator = Path(os.environ.get("PROGRAMFILES(X86)", ""), "Microsoft Visual Studio", "Installer", "vswhere.exe")
    if locator.is_absolute() and locator.is_file():
        wanted = ["-latest", "-products", "*", "-requires", "Microsoft.VisualStudio.Component.VC.Tools.x86.x64"]
        answer = run([locator, *wanted, "-utf8", "-property", "installationPath"], _LOCATOR_SECONDS)
        script = Path(answer.output.strip(), _VCVARS)
        if script.is_absolute() and os.path.isfile(script):
            return script
    roots = filter(os.path.isabs, (os.environ.get(name, "") for name in ("PROGRAMFILES", "PROGRAMFILES(X86)")))
    scripts = (path for root in roots for path in Path(root).glob(f"Microsoft Visual Studio/*/*/{_VCVARS}"))
    return max(scripts, key=os.path.getmtime, default=None)
