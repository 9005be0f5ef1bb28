"""The stored record of one fix: a numbered folder with record.json and the saved files. docs/fix.md has the format."""

import dataclasses
import datetime
import json
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from gpuguard._core.files import write_whole

from .output import FixError
from .supervisor import INSTALLED, INSTALLING

SCHEMA = 1
_NAME = "record.json"
_UNDOING = "undoing.json"  # its name while an undo is under way: a rename works on a full disk
_HEARTBEAT_NS = 500_000_000  # an installer may have outlived the last touch by this much
_SHAPES: dict[str, tuple[type, type]] = {
    **dict.fromkeys(("before", "after", "rewritten"), (dict, str)),
    **dict.fromkeys(("scope", "strays"), (list, str)),
    "time": (str, str),
    "files": (dict, int),
}


@dataclass
class Edit:
    """How to reverse our change of a text file. The rest of the file, which may hold credentials, is not kept."""

    before: str  # SHA-256
    after: str
    changes: list[tuple[int, str, str]]  # the offset in the new text, what stands there, and what stood there


@dataclass
class Record:
    """Paths are relative to the environment, so that a portable one can be moved."""

    folder: Path
    time: str
    state: Literal["started", "done"]  # "started": a fix is under way, or was cut off
    before: dict[str, str]  # the version of every package
    scope: list[str]  # the packages that may change; once done, those that did
    after: dict[str, str] = field(default_factory=dict)  # of those in the scope, once done
    files: dict[str, int] = field(default_factory=dict)  # path -> its name in saved/
    strays: list[str] = field(default_factory=list)  # what was in site-packages before, and was not saved
    edits: dict[str, Edit] = field(default_factory=dict)
    rewritten: dict[str, str] = field(default_factory=dict)  # of `files`, a manager's own -> SHA-256 once done

    @property
    def root(self) -> Path:
        return self.folder.parent.parent

    def relative(self, path: str | Path) -> str:
        try:
            return os.path.relpath(path, self.root).replace(os.sep, "/")
        except ValueError:  # another drive
            return str(path)

    def absolute(self, path: str) -> str:
        return os.path.normpath(os.path.join(self.root, path))

    def saved(self, number: int) -> str:
        """Numbers, since the files' own paths under this folder could pass Windows' limit."""
        return os.path.join(self.folder, "saved", str(number))

    @property
    def is_cut_off(self) -> bool:
        return self.state == "started" or (self.folder / _UNDOING).exists()

    def begin_undo(self) -> None:
        if self.state == "done" and not self.is_cut_off:
            (self.folder / _NAME).rename(self.folder / _UNDOING)

    def last_change(self) -> int | None:
        """What is newer than this time is not the fix's work. None: the record does not say."""
        names = {_NAME: 0, _UNDOING: 0} if self.state == "done" else {INSTALLED: 0, INSTALLING: _HEARTBEAT_NS}
        files = {self.folder / name: margin for name, margin in names.items()}
        return max((file.stat().st_mtime_ns + margin for file, margin in files.items() if file.exists()), default=None)

    def write(self) -> None:
        document = {"schema": SCHEMA, **dataclasses.asdict(self)}
        del document["folder"]
        write_whole(self.folder / _NAME, json.dumps(document, indent=0).encode())

    def delete(self) -> None:
        if file := _file_in(self.folder):
            file.unlink()  # first: half a record must never be restored from
        shutil.rmtree(self.folder, ignore_errors=True)


def now() -> str:
    return datetime.datetime.now().astimezone().isoformat(timespec="seconds")


def _file_in(folder: Path) -> Path | None:
    return next((folder / name for name in (_NAME, _UNDOING) if (folder / name).exists()), None)


def _folders(records: Path) -> list[Path]:
    numbered = (folder for folder in records.glob("*") if folder.name.isdecimal())
    return sorted(numbered, key=lambda folder: int(folder.name))


def new_folder(records: Path) -> Path:
    """Only under the lock: a folder without a record is then what a run left when it was killed while saving."""
    for folder in _folders(records):
        if not _file_in(folder):
            shutil.rmtree(folder, ignore_errors=True)
    folder = records / str(max((int(folder.name) for folder in _folders(records)), default=0) + 1)
    (folder / "saved").mkdir(parents=True)
    return folder


def latest(records: Path) -> Record | None:
    file = next(filter(None, map(_file_in, reversed(_folders(records)))), None)
    if file is None:
        return None
    try:
        document = json.loads(file.read_bytes())
        if (schema := document.pop("schema")) != SCHEMA:
            raise FixError(f"{file} has schema {schema}, and this gpuguard reads {SCHEMA}. Upgrade gpuguard.")
        for name, (kind, item) in _SHAPES.items():  # without its `files`, an undo would delete and not restore
            items = document[name].values() if kind is dict else document[name]
            if not (isinstance(document[name], kind) and all(isinstance(each, item) for each in items)):
                raise ValueError(name)
        if document["state"] not in ("started", "done"):
            raise ValueError("state")
        edits = {path: Edit(**edit) for path, edit in document.pop("edits").items()}
        return Record(file.parent, edits=edits, **document)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        problem = f"{file} is damaged ({error})."
        raise FixError(f"{problem} Delete its folder to go on without the means to undo that fix.") from error
