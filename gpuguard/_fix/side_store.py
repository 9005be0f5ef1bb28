"""The user's side stacks on the disk, and the files by which an environment's Pythons find theirs."""

import compileall
import contextlib
import csv
import os
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from importlib.metadata import Distribution, distributions
from pathlib import Path
from typing import Any

from gpuguard import _side_stack
from gpuguard._side_stack import stored
from gpuguard._side_stack.process import PACKAGE, POINTER
from gpuguard._startup import start_files

from .environment import files_under
from .output import FixError
from .processes import users_of

_START_FILE = "gpuguard_aside"


def current() -> dict[str, Any] | None:
    """This environment's side stack, whether or not it still applies."""
    try:
        return stored.read(record_path())
    except FileNotFoundError:
        return None
    except ValueError as error:
        way_out = "Upgrade gpuguard, or remove the side stack with `gpuguard fix --undo`."
        raise FixError(f"The side stack in {stored.home()} cannot be used: {error}. {way_out}") from error


def record_path() -> str:
    return os.path.join(stored.home(), stored.RECORD)


def exists() -> bool:
    return bool(stored.attached_home()) or os.path.exists(record_path())


def whole_stacks() -> Iterator[dict[str, Any]]:
    """Those of any environment whose packages this Python can load. A damaged file must not be shared."""
    for record in Path(stored.store()).glob(f"*/{stored.RECORD}"):
        with contextlib.suppress(OSError, ValueError, KeyError):
            stack = stored.read(str(record))
            is_alike = (stack["python"], stack["platform"]) == (sys.implementation.cache_tag, sysconfig.get_platform())
            if is_alike and is_intact(stack):
                yield stack


def is_intact(stack: dict[str, Any]) -> bool:
    """By the sizes that the wheels list. Of a file that several of them have, it holds any one's."""
    sizes: dict[Path, set[int]] = {}
    for file in (file for each in distributions(path=[stack["folder"]]) for file in _listed_files(each)):
        sizes.setdefault(Path(stack["folder"], file[0]), set()).add(int(file[2]))
    return stored.is_whole(stack) and all(file.is_file() and file.stat().st_size in sizes[file] for file in sizes)


def _listed_files(package: Distribution) -> Iterator[list[str]]:
    rows = csv.reader((package.read_text("RECORD") or "").splitlines())
    return (row for row in rows if row[2:] and row[2] and not row[0].startswith(("../", "bin/")))


def new_folder(home: Path) -> Path:
    """Never the name of the last one: a running job may have that in its path."""
    numbers = (int(folder.name) for folder in home.iterdir() if folder.name.isdecimal())
    folder = home / str(max(numbers, default=0) + 1)
    folder.mkdir()
    return folder


def sweep(home: Path) -> list[Path]:
    """Under the lock, delete all that the record does not name. Return the folders that a running job still needs."""
    try:
        named = stored.read(str(home / stored.RECORD))["folder"]
    except FileNotFoundError:
        named = ""
    (home / "trial.json").unlink(missing_ok=True)
    shutil.rmtree(home / "tmp", ignore_errors=True)
    for folder in (unnamed := [each for each in home.glob("*") if each.name.isdecimal() and str(each) != named]):
        if not users_of(set(files_under(folder.resolve()))):
            shutil.rmtree(folder, ignore_errors=True)
    return [folder for folder in unnamed if folder.exists()]


def attach() -> bool:
    """Return whether a fresh Python of the environment now finds its side stack."""
    site = Path(sysconfig.get_path("purelib"))
    package = site / PACKAGE
    try:
        package.mkdir(exist_ok=True)
        package.chmod(0o755)
        for source in Path(_side_stack.__file__).parent.glob("*.py"):
            start_files.write_for_all(package / source.name, source.read_bytes())
        compileall.compile_dir(package, quiet=2)  # a Python that may write no bytecode would compile it at every start
        start_files.write_for_all(package / POINTER, os.fsencode(stored.home_in_store()))
        origin = "Written by `gpuguard fix`. `gpuguard fix --undo` removes this file."
        start_files.write(site, _START_FILE, origin, PACKAGE, "start")
        if start_files.is_loaded_at_start(PACKAGE):
            return True
    except OSError:
        pass
    with contextlib.suppress(OSError):
        detach()
    return False


def detach() -> None:
    site = Path(sysconfig.get_path("purelib"))
    start_files.remove(site, _START_FILE)
    if (site / PACKAGE).exists():
        shutil.rmtree(site / PACKAGE)


def remove(home: Path) -> list[Path]:
    """Under the lock. Return the folders that a running job still needs."""
    detach()
    if _is_anothers(home):
        return []
    (home / stored.RECORD).unlink(missing_ok=True)
    shutil.rmtree(home / "seen", ignore_errors=True)
    return sweep(home)


def _is_anothers(home: Path) -> bool:
    """A copy of an environment names the original's side stack. One that was moved has left no original."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        prefix = stored.read(str(home / stored.RECORD))["prefix"]
        return bool(prefix != stored.prefix() and os.path.exists(prefix))
    return False
