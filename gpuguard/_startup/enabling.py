"""The one file by which `gpuguard enable` reaches every Python of an environment."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import py_compile
import site
import sys
import sysconfig
from pathlib import Path

from . import start_files
from .inheritance import RUN
from .process_kind import HOOK

# Python reads .pth files in alphabetical order, and this name follows those that make an editable install importable.
_NAME = "gpuguard_enabled"
FILE_NAME = f"{_NAME}.pth"
_ORIGIN = "Written by `gpuguard enable`. `gpuguard disable` removes this file."


class CannotEnable(Exception):
    pass


def enabling_files() -> list[Path]:
    """Every such file that this Python reads. A virtual environment may also read its base's."""
    folders = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    return [path for folder in dict.fromkeys(folders) if os.path.isfile(path := Path(folder, FILE_NAME))]


def is_enabled() -> bool:
    return bool(enabling_files())


def describe_state() -> str:
    if files := enabling_files():
        if not start_files.is_readable_by_all(files[0]):
            return f"on only for the users who may read {files[0]}; its owner can run `gpuguard enable` again"
        if HOOK not in sys.modules:
            return f"off, although {files[0]} is there; run `gpuguard enable` again"
        return f"on in every Python of this environment ({files[0]})"
    return "on under `gpuguard run`" if RUN in os.environ else "off; `gpuguard enable` turns it on"


def enable() -> Path:
    """Write the file, and see in a fresh Python that it works. If it does not, nothing is left behind."""
    path = _own_folder() / FILE_NAME
    was_there = path.exists()
    start_files.write(path.parent, _NAME, _ORIGIN, HOOK, "install")
    _compile_hook()
    if not start_files.is_loaded_at_start(HOOK):
        if not was_there:
            start_files.remove(path.parent, _NAME)
        raise CannotEnable(_why_hook_does_not_run(path))
    return path


def disable() -> list[Path]:
    """Remove this environment's files, and return them. Those that a virtual environment shares with its base stay."""
    own = [path for path in enabling_files() if not _is_virtual() or path.is_relative_to(sys.prefix)]
    for path in own:
        start_files.remove(path.parent, _NAME)
    return own


def _is_virtual() -> bool:
    return sys.prefix != sys.base_prefix


def _own_folder() -> Path:
    is_users_install = site.ENABLE_USER_SITE and Path(__file__).is_relative_to(site.getusersitepackages())
    return Path(site.getusersitepackages() if is_users_install and not _is_virtual() else sysconfig.get_path("purelib"))


def _compile_hook() -> None:
    """uv installs no bytecode, and a Python that may write none would compile the hook at every start."""
    spec = importlib.util.find_spec(HOOK)
    if spec and spec.origin:
        with contextlib.suppress(OSError):
            py_compile.compile(spec.origin, quiet=2)


def _why_hook_does_not_run(path: Path) -> str:
    if sys.flags.no_site and (embedded := sorted(Path(sys.executable).parent.glob("*._pth"))):
        return f"this embedded Python reads no .pth files; add the line `import site` to {embedded[0]}"
    return f"a fresh Python did not load the hook through {path}; install gpuguard into this environment first"
