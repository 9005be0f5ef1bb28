"""Which fault of a cache an error shows. The guards ask only about code that touches nothing but that cache."""

import errno
import os
import sys
from pathlib import Path

from gpuguard._compat.windows import MAX_PATH as MAX_PATH
from gpuguard._core.errors import PrecheckFailed
from gpuguard._core.record import Diagnosis
from gpuguard._diagnosis import messages
from gpuguard._machine.host import why_unusable

CORRUPT, RACE, TOO_LONG, UNUSABLE = CODES = ("cache-corrupt", "cache-race", "path-too-long", "cache-unusable")
_MAX_FOLDER_PATH = MAX_PATH - 12  # Windows keeps room for an 8.3 name

_COLLISIONS = {errno.EBUSY, errno.EEXIST, errno.ENOENT, errno.ENOTEMPTY, errno.ESTALE, errno.ETXTBSY}
_REFUSALS = {errno.EACCES, errno.EDQUOT, errno.EIO, errno.EISDIR, errno.ELOOP, errno.ENOSPC, errno.ENOTDIR}
_REFUSALS |= {errno.EINVAL, errno.EPERM, errno.EROFS}
_ACCESS_DENIED, _SHARING_VIOLATION, _NAME_TOO_LONG = 5, 32, 206  # Windows' own numbers
_REASONS = {messages.NOT_EXECUTABLE_HERE: UNUSABLE, messages.DISK_REFUSES: UNUSABLE, messages.STALE_HANDLE: RACE}


def found(code: str, path: str | Path | None, problem: object) -> Diagnosis:
    from gpuguard._diagnosis.catalogue import describe

    return describe(code, path=path, problem=problem)


def damaged(path: str | Path, problem: object) -> PrecheckFailed:
    return PrecheckFailed(found(CORRUPT, path, problem))


def is_inside(path: str | Path | None, folder: str | Path | None) -> bool:
    return bool(path and folder and Path(os.path.abspath(path)).is_relative_to(os.path.abspath(folder)))


def is_too_long(error: OSError) -> bool:
    """Windows reports most such paths as missing files."""
    if error.errno == errno.ENAMETOOLONG or getattr(error, "winerror", None) == _NAME_TOO_LONG:
        return True
    longest = max(len(str(name or "")) for name in (error.filename, error.filename2))
    return sys.platform == "win32" and error.errno == errno.ENOENT and longest >= _MAX_FOLDER_PATH


def diagnose_error(error: Exception, folder: str | None) -> Diagnosis | None:
    """`folder` is the cache's own. None where the cache is not to blame."""
    if isinstance(error, PrecheckFailed):
        return error.diagnosis if error.diagnosis.code in CODES else None
    if isinstance(error, OSError) and error.errno is not None:
        code = _code_of(error, folder)
        return found(code, error.filename or folder, error.strerror) if code else None
    return None


def diagnose_text(error: Exception, path: str | None) -> Diagnosis | None:
    """For the failure of a module's load or build."""
    for message, code in _REASONS.items():
        if reason := message.find(error):
            return found(code, path, reason)
    return None


def _code_of(error: OSError, folder: str | None) -> str | None:
    if is_too_long(error):
        return TOO_LONG
    windows = getattr(error, "winerror", None)
    is_held_open = windows == _SHARING_VIOLATION or (windows == _ACCESS_DENIED and error.filename2 is not None)
    if is_held_open or error.errno in _COLLISIONS:
        is_a_file_in_the_way = error.errno == errno.EEXIST and not error.filename2 and os.path.isfile(error.filename)
        return UNUSABLE if is_a_file_in_the_way or not folder or why_unusable(folder) else RACE
    return UNUSABLE if error.errno in _REFUSALS else None
