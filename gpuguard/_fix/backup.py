"""Saving packages before an installer runs.

A saved file is a hard link, which takes no room until the installer deletes the original. Installers never write into
a file that exists, so the link keeps the old content. A disk without links gets copies.
"""

import contextlib
import filecmp
import os
import shutil
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from .edits import digest
from .environment import Environment, Package, files_under, versions
from .record import Record
from .supervisor import INSTALLED

CUDA_LIBRARIES = ("nvidia-", "cuda-")
_TORCH_WRITES = ("functorch", "nvidia", "torchgen", "triton")


def save(record: Record, environment: Environment, packages: Sequence[Package], rewritten: Iterable[Path]) -> None:
    """`rewritten` are a manager's own files, which it does write into."""
    for number, path in enumerate(sorted(files_at_stake(environment, packages, record.scope))):
        link_or_copy(path, record.saved(number))
        record.files[record.relative(path)] = number
    for file in filter(Path.exists, rewritten):
        number = max(record.files.values(), default=-1) + 1
        shutil.copy2(file, record.saved(number))
        record.files[record.relative(file)], record.rewritten[record.relative(file)] = number, ""
    entries = {entry for site in environment.sites for entry in site.glob("*")}
    record.strays = sorted(map(record.relative, entries - top_entries(environment, map(record.absolute, record.files))))
    (record.folder / INSTALLED).touch()


def files_at_stake(environment: Environment, packages: Sequence[Package], scope: Collection[str]) -> set[str]:
    """Those of these packages, and all others in the same folders: triton overwrites triton-nightly, for one."""
    own = files_of(packages, scope)
    names = [*(name.replace("-", "_") for name in scope), *(_TORCH_WRITES if "torch" in scope else ())]
    folders = top_entries(environment, own) | {site / name for site in environment.sites for name in names}
    beside = (path for folder in folders for path in files_under(folder) if not is_bytecode(path))
    return {path for path in (*own, *beside) if os.path.islink(path) or os.path.isfile(path)}


def top_entries(environment: Environment, paths: Iterable[str]) -> set[Path]:
    """The entries of site-packages that hold these files."""
    prefixes = [f"{site}{os.sep}" for site in environment.sites]
    tops = {
        prefix + path.removeprefix(prefix).partition(os.sep)[0]
        for path in paths
        for prefix in prefixes
        if path.startswith(prefix)
    }
    return set(map(Path, tops))


def link_or_copy(path: str, saved: str) -> None:
    if not os.path.islink(path):
        with contextlib.suppress(OSError):
            os.link(path, saved)
            return
    shutil.copy2(path, saved, follow_symlinks=False)


def files_of(packages: Iterable[Package], names: Collection[str]) -> set[str]:
    return {path for package in packages if package.name in names for path in package.files}


def is_bytecode(path: str) -> bool:
    return os.path.basename(os.path.dirname(path)) == "__pycache__"


def keep_what_changed(
    record: Record, before: Sequence[Package], after: Sequence[Package], planned: Collection[str]
) -> None:
    """Finish the record of a fix that worked, and let go of the packages that it left alone."""
    now = versions(after)
    changed = {name for name in (*record.scope, *now) if name in planned or now.get(name) != record.before.get(name)}
    changed &= {*record.scope, *now.keys() - record.before.keys()}
    needed = files_of(before, changed)
    unneeded = {
        path: number
        for path, number in record.files.items()
        if record.absolute(path) not in needed and is_same(record.saved(number), record.absolute(path))
    }
    record.files = {path: number for path, number in record.files.items() if path not in unneeded}
    rewritten = record.rewritten.keys() - unneeded
    record.rewritten = {path: digest(Path(record.absolute(path)).read_bytes()) for path in sorted(rewritten)}
    record.scope, record.after = sorted(changed), {name: now[name] for name in sorted(changed) if name in now}
    record.state, record.strays = "done", []
    record.write()
    for number in unneeded.values():
        with contextlib.suppress(OSError):
            os.unlink(record.saved(number))


def is_same(saved: str, path: str) -> bool:
    try:
        if os.path.islink(saved):
            return os.readlink(saved) == os.readlink(path)
        return os.path.samefile(saved, path) or filecmp.cmp(saved, path)
    except OSError:
        return False
