"""The machines that the checks run on. Each fault is real, and lives in a scratch folder and a child's variables."""

import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gpuguard._machine.children import empty_caches, import_path
from gpuguard._machine.packages import package_folder

# With one of these set, a check would pass without running what it names.
_NOT_INHERITED = (
    "GPUGUARD_EXECUTOR_REWRITES",
    "CUDA_LAUNCH_BLOCKING",
    "TORCH_COMPILE_DISABLE",
    "TORCHDYNAMO_DISABLE",
    "TORCHDYNAMO_SUPPRESS_ERRORS",
    "TRITON_INTERPRET",
)
_PTXAS_VARIABLES = [
    f"TRITON_PTXAS{kind}{suffix}_PATH" for kind in ("", "_BLACKWELL", "-BLACKWELL") for suffix in ("", ".EXE")
]
_PTXAS_BANNER = "Cuda compilation tools, release {0}, V{0}.0"
_CRASHING_PTXAS = {
    "ptxas": '#!/bin/sh\n[ "$1" = --version ] && echo "{}" && exit 0\nkill -KILL $$\n',
    "ptxas.bat": '@if "%~1"=="--version" (echo {}& exit /b 0)\r\n@exit /b -1073741819\r\n',
}
_CACHED_CODE = (".cubin", ".py", ".so", ".pyd")


@dataclass
class ChildMachine:
    scratch: Path
    cuda: str  # torch's release of it
    env: dict[str, str | None]  # the changes; None removes a variable
    path: list[str]  # `sys.path`

    def use_caches(self, name: str) -> None:
        self.env |= empty_caches(self.scratch / name)


def prepare(setup: str, scratch: Path, cuda: str) -> ChildMachine:
    env: dict[str, str | None] = dict.fromkeys(_NOT_INHERITED)
    env |= dict.fromkeys(("XDG_CACHE_HOME", "LOCALAPPDATA"), str(scratch))  # the guard's private cache
    machine = ChildMachine(scratch, cuda, env, import_path())
    machine.use_caches("h")
    if spoil := SETUPS[setup]:
        spoil(machine)
    return machine


def _hide_compilers(machine: ChildMachine) -> None:
    machine.use_caches("c")
    if sys.platform == "win32":  # triton-windows brings a compiler, and torch needs PATH for its DLLs
        machine.env |= dict.fromkeys(("CC", "CXX"), str(machine.scratch / "absent" / "cl.exe"))
    else:
        machine.env |= {"PATH": str(machine.scratch / "absent"), "CC": None, "CXX": None}


def _remove_ptxas(machine: ChildMachine) -> None:
    """Triton always falls back on its own copy, so the child gets a mirror of the package without it."""
    machine.use_caches("m")
    machine.env |= dict.fromkeys(_PTXAS_VARIABLES)
    triton, mirror = package_folder("triton"), machine.scratch / "mirror"
    if triton and not mirror.exists():
        shutil.copytree(triton, mirror / "triton", ignore=_assemblers, copy_function=_link_or_copy)
    machine.path.insert(0, str(mirror))


def _assemblers(folder: str, names: list[str]) -> list[str]:
    return [name for name in names if name.startswith("ptxas")] if os.path.basename(folder) == "bin" else []


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.symlink(source, target)
    except OSError:  # on Windows that takes a privilege
        shutil.copyfile(source, target)


def _crash_ptxas(machine: ChildMachine) -> None:
    """It gives its version, so Triton takes it, and dies on any real work, as under the kernel's memory killer."""
    machine.use_caches("f")
    ptxas = machine.scratch / ("ptxas.bat" if sys.platform == "win32" else "ptxas")
    ptxas.write_bytes(_CRASHING_PTXAS[ptxas.name].format(_PTXAS_BANNER.format(machine.cuda)).encode())
    ptxas.chmod(0o700)
    machine.env |= dict.fromkeys(_PTXAS_VARIABLES, str(ptxas))


def _spoil_caches(machine: ChildMachine) -> None:
    """Cut the healthy checks' compiled code short, as a full disk or a kill does."""
    for path in (machine.scratch / "h").rglob("*"):
        if path.suffix in _CACHED_CODE and path.is_file():
            os.truncate(path, path.stat().st_size // 3)


SETUPS: dict[str, Callable[[ChildMachine], None] | None] = {
    "healthy": None,
    "alone": None,
    "unbroken": None,
    "no-compiler": _hide_compilers,
    "ptxas-missing": _remove_ptxas,
    "ptxas-fails": _crash_ptxas,
    "spoilt-cache": _spoil_caches,
}
