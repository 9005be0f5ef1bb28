"""The folder that stands in for a compiler cache. Code is loaded from it, so nobody else may be able to write there."""

import atexit
import contextlib
import functools
import os
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from gpuguard._machine.host import why_unusable

_LEAST_ROOM = 16 << 20
_LIMIT = 4 << 30
_DAY = 24 * 3600
_SHARED_FOLDERS = ("/var/tmp", "/dev/shm")


def private_roots() -> Iterator[Path]:
    """Each usable folder of this user's, created as it is asked for. Those that outlast the job come first."""
    for parent, name in _places():
        with contextlib.suppress(OSError):
            parent.mkdir(mode=0o700, exist_ok=True)
            root = parent.resolve() / name
            root.mkdir(mode=0o700, exist_ok=True)
            if _is_private(root) and _has_room(root):
                yield root
    with contextlib.suppress(OSError):  # someone else may have taken every name that can be guessed
        root = folder_for_this_process(Path(tempfile.gettempdir()).resolve())
        if _is_private(root) and _has_room(root):
            yield root


def trim(root: Path, limit: int = _LIMIT) -> None:
    """Once a day, remove what was used longest ago until the rest fits. A running job may need the last day's files."""
    stamp, yesterday = root / "trimmed", time.time() - _DAY
    with contextlib.suppress(OSError):
        if stamp.exists() and stamp.stat().st_mtime > yesterday:
            return
        stamp.touch()
        entries = sorted(_entries(root))
        excess = sum(size for _, size, _ in entries) - limit
        for last_use, size, files in entries:
            if excess > 0 and last_use < yesterday:
                excess -= size
                for file in files:
                    with contextlib.suppress(OSError):  # Windows keeps a library that is loaded
                        file.unlink()


def _entries(root: Path) -> Iterator[tuple[float, int, list[Path]]]:
    """The last use, the size and the files of each folder: a compiled kernel's files serve only together."""
    for folder, _, names in os.walk(root):
        with contextlib.suppress(OSError, ValueError):
            found = {Path(folder, name): os.lstat(Path(folder, name)) for name in names}
            last_use = max(max(each.st_atime, each.st_mtime) for each in found.values())
            yield last_use, sum(each.st_size for each in found.values()), list(found)


@functools.cache
def folder_for_this_process(parent: Path) -> Path:
    folder, owner = Path(tempfile.mkdtemp(prefix="gpuguard-", dir=parent)), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # not in a forked child
            shutil.rmtree(folder, ignore_errors=True)

    return folder


def _places() -> Iterator[tuple[Path, str]]:
    home = Path(os.path.expanduser("~"))
    if sys.platform == "win32":  # only folders of the user's profile, whose access list a new folder inherits
        places = [(Path(os.environ.get("LOCALAPPDATA", "")), "gpuguard"), (home, ".gpuguard")]
    else:
        shared = (os.environ.get("TMPDIR", ""), "/tmp", *_SHARED_FOLDERS)
        places = [(Path(os.environ.get("XDG_CACHE_HOME", "")), "gpuguard"), (home / ".cache", "gpuguard")]
        places += [(Path(folder), f"gpuguard-{os.getuid()}") for folder in shared if os.path.isdir(folder)]
    yield from (place for place in dict.fromkeys(places) if place[0].is_absolute())


def _is_private(root: Path) -> bool:
    own = root.lstat()
    if not stat.S_ISDIR(own.st_mode):
        return False
    if sys.platform == "win32":
        return not own.st_reparse_tag  # a junction
    return own.st_uid == os.getuid() and not own.st_mode & 0o077 and all(map(_keeps_its_entries, root.parents))


def _keeps_its_entries(folder: Path) -> bool:
    """Otherwise another user could rename our folder, and put one of their own in its place."""
    if sys.platform == "win32":
        return True
    status = folder.stat()
    writers = 0o002 if status.st_gid == os.getgid() else 0o022  # many systems give each user a group of their own
    return status.st_uid in (0, os.getuid()) and bool(status.st_mode & stat.S_ISVTX or not status.st_mode & writers)


def _has_room(root: Path) -> bool:
    return why_unusable(root) is None and shutil.disk_usage(root).free >= _LEAST_ROOM
