"""Loading a wheel's CUDA library by its path. The loader then gives it to whoever asks for that name."""

import ctypes
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from gpuguard._core import policy
from gpuguard._core.ladder import Fault
from gpuguard._machine.cuda_wheels import libraries_in, search_path, wheel_libraries
from gpuguard._machine.elf import read_elf
from gpuguard._packages.profile import SITE

REPAIR = "repaired by loading the wheel's own"


def is_loaded(name: str) -> bool:
    if sys.platform == "win32":
        find = ctypes.WinDLL("kernel32").GetModuleHandleW
        find.restype = ctypes.c_void_p
        return bool(find(name))
    try:
        ctypes.CDLL(name, mode=os.RTLD_NOLOAD | os.RTLD_LAZY)
    except OSError:
        return False
    return True


def preload(library: Path, wheels: Mapping[str, Path]) -> None:
    """The wheels' libraries that it needs go first, or LD_LIBRARY_PATH would choose them."""
    if is_loaded(library.name):
        return
    if elf := read_elf(library):
        near = {**wheels, **libraries_in([library.parent, *elf.folders])}
        for name in filter(near.__contains__, elf.needed):
            preload(near[name], wheels)
    ctypes.CDLL(str(library))  # ctypes never unloads


def unfound_fault(libraries: Sequence[Path], user: str, replaces: type[Exception]) -> Fault:
    from gpuguard._diagnosis.commands import this_shell

    from .advice import diagnose_unfound

    return Fault(diagnose_unfound(libraries, user, search_path(), this_shell()), SITE, f"loading {user}", replaces)


def load_unfound(libraries: Iterable[Path], user: str) -> Fault | None:
    """For native code that is about to ask for these by name. None: they were loaded already."""
    if not (unloaded := [library for library in libraries if not is_loaded(library.name)]):
        return None
    fault, wheels = unfound_fault(unloaded, user, RuntimeError), wheel_libraries()
    fault.check_allowed("repair", how=REPAIR)
    for library in unloaded:
        preload(library, wheels)
    return fault


def supply(missing: str, asked_for: str, error: Exception, supplied: list[Path]) -> Fault | None:
    """Load the missing library from a wheel, and add it to `supplied`. None: no wheel helps."""
    wheels = wheel_libraries() if policy.is_guarded(SITE) else {}
    library = wheels.get(missing)
    if library is None or library in supplied:
        return None
    supplied.append(library)
    user = "The program" if asked_for in wheels else os.path.basename(asked_for)
    fault = unfound_fault(supplied, user, type(error))
    fault.check_allowed("repair", error, REPAIR)
    try:
        preload(library, wheels)
    except OSError:
        return None
    return fault
