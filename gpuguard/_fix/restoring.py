"""Putting saved packages back, without an installer, an index or free space.

Only a file that is known to be the fix's own work is deleted. Any other that is in the way is moved aside, and named.
"""

import contextlib
import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from .backup import files_of, is_bytecode, is_same, top_entries
from .edits import digest, reverse_edit
from .environment import Environment, Package, files_under
from .exclusion import uninterrupted
from .output import FixError, Output
from .record import Record

_PARKED = ("~", ".tmp")  # pip parks old files in ~orch, and uv stages new ones in .tmpXXXX


def go_back(
    record: Record, environment: Environment, scope: Collection[str], output: Output, *, is_watched: bool = False
) -> bool:
    """Return whether all is as it was. `is_watched`: the fix is this run's, so nobody has been at work since."""
    try:
        with uninterrupted():
            shutil.rmtree(record.folder / "tmp", ignore_errors=True)
            restore = _Restore(record, environment, scope, is_watched)
            restore.run()
    except OSError as error:
        problem = f"The environment could not be put back yet: {error}."
        raise FixError(f"{problem} Nothing is lost: correct that, and run `gpuguard fix --undo`.") from error
    for line in restore.left:
        output.say(line)
    if restore.kept:
        names = sorted(entry.name for entry in top_entries(environment, restore.kept)) or sorted(restore.kept)
        output.say(f"Files of {', '.join(names)} may not be the fix's, and were moved to {restore.keep}.")
    return not restore.left


class _Restore:
    """Cut off at any point, it can be run again: a saved file leaves the record only by taking its old place."""

    def __init__(self, record: Record, environment: Environment, scope: Collection[str], is_watched: bool) -> None:
        self.record, self.environment, self.scope, self.is_watched = record, environment, scope, is_watched
        self.packages, self.last_change = environment.packages(), record.last_change()
        self.saved = {record.absolute(path): record.saved(number) for path, number in record.files.items()}
        self.keep = record.folder.with_name(f"kept-{record.time[:19].replace(':', '')}")
        self.kept: set[str] = set()
        self.left: list[str] = []  # what stays as the fix made it, in words
        later = {path for each in self.packages if self._is_later(each.installed_at) for path in each.files}
        self._the_fixes = (files_of(self.packages, scope) | self.saved.keys()) - later

    def run(self) -> None:
        theirs = files_of(self.packages, self.scope)
        # Packages share files such as nvidia/__init__.py. A Python package inside a conda package goes with that.
        staying = [each for each in self.packages if str(each.listing) not in theirs]
        doomed = (theirs - {path for each in staying for path in each.files}) | set(self._strays(theirs))
        doomed -= self.saved.keys()
        self._spare_later_neighbours(staying, theirs)
        listings = {str(package.listing) for package in self.packages if package.name in self.scope}
        for path in doomed - listings:
            self._clear(path)
        _tidy(doomed, self.saved, self.environment)
        for path in doomed & listings:  # last, since a second run needs them
            self._clear(path)
        self._reverse_edits()
        replaced = [path for path, kept in self.saved.items() if os.path.lexists(kept) and not is_same(kept, path)]
        _tidy({*listings, *replaced}, self.saved, self.environment)
        for path in replaced:
            with _unless_bytecode(path):
                self._put_back(path)
        self.record.delete()

    def _is_later(self, time: int) -> bool:
        return not self.is_watched and (self.last_change is None or time > self.last_change)

    def _spare_later_neighbours(self, staying: Sequence[Package], theirs: set[str]) -> None:
        """One that shares a folder with the fix's packages was saved too, and may have been upgraded since."""
        for package in staying:
            if package.name not in self.scope and package.version != self.record.before.get(package.name):
                for path in package.files - theirs:
                    self.saved.pop(path, None)

    def _strays(self, theirs: Collection[str]) -> Iterator[str]:
        """An installer that is cut off leaves files of no package."""
        if self.record.state == "done":
            return
        earlier = set(map(self.record.absolute, self.record.strays))
        owned = {path for package in self.packages for path in package.files}
        listings = (str(package.listing) for package in self.packages if package.name in self.scope)
        written = top_entries(self.environment, [*self.saved, *theirs, *listings])
        for entry in (entry for site in self.environment.sites for entry in site.glob("*")):
            is_parked = entry.name.startswith(_PARKED)
            if str(entry) in earlier or entry.is_symlink():
                continue
            if is_parked or entry in written or not self._is_later(entry.lstat().st_mtime_ns):
                for path in files_under(entry) if entry.is_dir() else [str(entry)]:
                    if path in owned or path in earlier:
                        continue
                    if is_parked:
                        self._the_fixes.add(path)
                        yield path
                    elif not is_bytecode(path) and not (self.last_change and self._is_later(_time(path))):
                        yield path

    def _reverse_edits(self) -> None:
        for name, edit in self.record.edits.items():
            if not reverse_edit(Path(path := self.record.absolute(name)), edit):
                self.left.append(f"{path} has been edited since, and is left as it is. These changes were the fix's:")
                for _, new, old in edit.changes:
                    self.left.append(f"  {old.strip() or '(nothing)'} became {new.strip() or '(nothing)'}")
        for name, expected in self.record.rewritten.items():
            file = Path(path := self.record.absolute(name))
            is_back = not os.path.exists(self.saved[path])  # by a run that was cut off
            if expected and not is_back and not (file.exists() and digest(file.read_bytes()) == expected):
                del self.saved[path]  # its manager has written to it since
                self.left += [_relock(file, self.record, self.scope)] if file.name == "uv.lock" else []

    def _clear(self, path: str) -> None:
        if not os.path.lexists(path) or (os.path.isdir(path) and not os.path.islink(path)):
            return
        is_ours = path in self._the_fixes and not self._is_later(_time(path))
        if is_ours or self.is_watched or is_bytecode(path):
            with _unless_bytecode(path):
                _remove(path, self.record)
            return
        site = next((site for site in self.environment.sites if Path(path).is_relative_to(site)), Path(path).parent)
        target = self.keep / Path(path).relative_to(site)
        target.parent.mkdir(parents=True, exist_ok=True)
        while os.path.lexists(target):
            target = target.with_name(f"{target.name}~")
        shutil.move(path, target)
        self.kept.add(path)

    def _put_back(self, path: str) -> None:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        self._clear(path)
        try:
            os.rename(self.saved[path], path)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            shutil.copy2(self.saved[path], path, follow_symlinks=False)
            os.unlink(self.saved[path])


def _time(path: str) -> int:
    return os.lstat(path).st_mtime_ns


def _relock(file: Path, record: Record, scope: Collection[str]) -> str:
    earlier = [name for name in sorted(scope) if name in record.before and name in record.after]
    pins = " ".join(f"--upgrade-package {name}=={record.before[name]}" for name in earlier)
    problem = f"{file} has changed since and is left as it is, so `uv sync` may bring back the fix's builds."
    return f"{problem} To prevent that, run: uv lock {pins}"


def _unless_bytecode(path: str) -> contextlib.suppress:
    """One run under sudo leaves bytecode that the user cannot touch. Python passes over what is out of date."""
    return contextlib.suppress(*([OSError] if is_bytecode(path) else []))


def _remove(path: str, record: Record) -> None:
    try:
        os.unlink(path)
    except PermissionError:
        if os.name != "nt":
            raise
        # Windows deletes neither a read-only file nor a loaded library, but it renames both.
        os.chmod(path, stat.S_IWRITE)
        os.replace(path, os.path.join(tempfile.mkdtemp(dir=record.folder), "in-use"))


def _tidy(removed: Collection[str], saved: Collection[str], environment: Environment) -> None:
    """Remove their bytecode, and empty folders, which Python would import as a package with nothing in it."""
    folders = {Path(os.path.dirname(path)) for path in removed}
    folders |= {folder.parent for folder in folders if folder.name == "__pycache__"}
    kept = {environment.root, *environment.sites}
    for folder in sorted(folders, key=lambda folder: len(folder.parts), reverse=True):
        with contextlib.suppress(OSError):
            for bytecode in folder.glob("__pycache__/*.pyc"):
                if str(bytecode) not in saved and str(folder / f"{bytecode.name.partition('.')[0]}.py") in removed:
                    bytecode.unlink()
            (folder / "__pycache__").rmdir()
        with contextlib.suppress(OSError):
            while folder not in kept:
                folder.rmdir()
                folder = folder.parent
