"""torch's build lock is a file that its owner keeps open, and removes. A killed build leaves it behind."""

import contextlib
import os
import random
import signal
import sys
import time
from pathlib import Path
from typing import Any

from gpuguard._core import policy
from gpuguard._core.ladder import Fault

from . import SITE

_POLL_SECONDS = 0.1
_RELEASE_SECONDS = 1  # an owner closes the file just before it removes it
_PATIENCE_SECONDS = 120
_LOCAL_FILESYSTEMS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "tmpfs", "overlay")


def surviving(baton: Any) -> Any:
    class FileBaton(baton):  # type: ignore[misc]
        def try_acquire(self, /, *args: Any, **kwargs: Any) -> bool:
            """It does the waiting too, since the owner may die meanwhile. False then says that the build has ended."""
            if super().try_acquire(*args, **kwargs):
                return True
            lock, patient_until = Path(self.lock_file_path), time.monotonic() + _PATIENCE_SECONDS
            while policy.is_guarded(SITE) and lock.exists():
                if (descriptor := _take_over(lock)) is not None:
                    self.fd = descriptor
                    return True
                if time.monotonic() > patient_until and not _is_on_local_disk(lock):
                    _fault(lock, "may have been left by a killed build").warn("waits on: another machine may hold it")
                    break
                time.sleep(_POLL_SECONDS * random.SystemRandom().uniform(0.5, 1.5))  # waiters must not look together
            return False

    return FileBaton


def _take_over(lock: Path) -> int | None:
    """An open descriptor of the lock, if no process has one. That makes the caller its owner."""
    descriptor = None
    with contextlib.suppress(OSError):
        descriptor = _claim(lock)
    if descriptor is not None:
        try:
            _fault(lock, "was left by a build that was killed").record_repair("repaired by taking the lock over")
        except Exception:
            os.close(descriptor)
            raise
    return descriptor


def _claim(lock: Path) -> int | None:
    """The system knows who has a file open, in other containers too: it then refuses a rename, or a lease."""
    if sys.platform == "win32":
        os.rename(lock, lock)
        time.sleep(_RELEASE_SECONDS)
        os.remove(lock)
        return os.open(lock, os.O_CREAT | os.O_EXCL)
    if sys.platform != "linux" or not _is_on_local_disk(lock):
        return None
    import fcntl

    with open(lock, "rb") as file:
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # a broken lease would otherwise end this process
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        time.sleep(_RELEASE_SECONDS)
        is_dead = os.path.samestat(os.fstat(file.fileno()), lock.stat()) and not _has_orphaned_ninja(lock.parent)
        return os.dup(file.fileno()) if is_dead else None


def _is_on_local_disk(path: Path) -> bool:
    """Or on Windows, whose shares know the files that other machines have open."""
    if sys.platform != "linux":
        return sys.platform == "win32"
    mounts = (line.split() for line in Path("/proc/mounts").read_text(errors="replace").splitlines())
    kinds = {Path(place.replace("\\040", " ")): kind for _, place, kind, *_ in mounts}
    return next((kinds[each] for each in path.resolve().parents if each in kinds), "") in _LOCAL_FILESYSTEMS


def _has_orphaned_ninja(folder: Path) -> bool:
    """It goes on building when only its Python was killed."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "comm").read_bytes() == b"ninja\n" and (process / "cwd").samefile(folder):
                return True
    return False


def _fault(lock: Path, what: str) -> Fault:
    from gpuguard._diagnosis.catalogue import describe

    diagnosis = describe("build-lock-stale", summary=f"The lock of an extension's build {what}.", lock=lock)
    return Fault(diagnosis, SITE, "torch.utils.cpp_extension")
