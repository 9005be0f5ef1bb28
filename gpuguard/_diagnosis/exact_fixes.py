"""Fixes that name this machine's own versions and folders, for the causes that no pre-check words."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from .._compat.builds import release_of
from .._compat.install import triton_windows_requirement
from .._machine.packages import installed_version, required_versions
from .commands import pip_command

_TRITONS = ("triton", "triton-windows", "pytorch-triton")


def exact_fix(code: str) -> str | None:
    """None: the catalogue's words are the best there are."""
    return _FIXES[code]() if code in _FIXES else None


def _matching_triton() -> str | None:
    if sys.platform != "win32":
        pin = required_versions("torch", "triton")
        return f"triton{pin.specifier}" if pin else None
    torch = installed_version("torch")
    release = release_of(torch) if torch else None
    return triton_windows_requirement(release.triton_windows) if release and release.triton_windows else None


def _installed_tritons() -> dict[str, str]:
    return {name: version for name in _TRITONS if (version := installed_version(name))}


def _install_triton() -> str | None:
    wanted = _matching_triton()
    return pip_command("install", wanted) if wanted and not _installed_tritons() else _reinstall_triton()


def _reinstall_triton() -> str | None:
    wanted, installed = _matching_triton(), _installed_tritons()
    if wanted is None or not installed:
        return None
    return f"{pip_command('uninstall', '-y', *installed)}\n{pip_command('install', wanted)}"


def _match_triton() -> str | None:
    wanted = _matching_triton()
    if wanted is None:
        return None
    otherwise = "If that is installed already, upgrade the library that the traceback ends in."
    return f"{pip_command('install', wanted)}\n{otherwise}"


def _leave_one_triton() -> str | None:
    commands = _reinstall_triton()
    return commands and f"Rename any triton.py or triton folder of your own. If there is none:\n{commands}"


def _clear_caches() -> str:
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    triton = os.environ.get("TRITON_CACHE_DIR") or Path(home, ".triton", "cache")
    inductor = os.environ.get("TORCHINDUCTOR_CACHE_DIR") or Path(tempfile.gettempdir(), "torchinductor_*")
    return f"Stop the job, and empty these caches, which will be built again:\n{triton}\n{inductor}"


def _install_headers() -> str | None:
    python = "{}.{}".format(*sys.version_info)
    if sys.platform == "win32":
        return f"Copy the `include` and `libs` folders of a full Python {python} into {Path(sys.executable).parent}."
    return f"Install Python's headers; on Debian and Ubuntu:\napt-get install python{python}-dev"


_FIXES: dict[str, Callable[[], str | None]] = {
    "triton-missing": _install_triton,
    "triton-version-mismatch": _match_triton,
    "triton-install-conflict": _leave_one_triton,
    "cache-corrupt": _clear_caches,
    "python-headers-missing": _install_headers,
}
