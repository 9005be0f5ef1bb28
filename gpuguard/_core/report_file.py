"""Where this process keeps its report, and how that file stays whole.

Every `import gpuguard` loads this module, so what only a write needs is imported there.
"""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

from .process import rank
from .state import ForkSafeLock

# Children inherit this, and so learn that the plain name is taken: "<pid>|<rank>|<setting>|<absolute path>".
_OWNER = "_GPUGUARD_REPORT_OWNER"
_ANOTHER_PROCESS = 0

_lock = ForkSafeLock()
_path: str | None = None
_owner_pid = 0
_has_complained = False


def keep_at(setting: str, *, is_taken: bool = False) -> None:
    """Choose the file now, so that a later `chdir` does not move it. If the name `is_taken`, write as a child does."""
    global _path, _owner_pid, _has_complained
    _path, _owner_pid, _has_complained = None, _ANOTHER_PROCESS if is_taken else os.getpid(), False
    if not setting:
        return
    _path = os.path.expanduser(setting)
    with contextlib.suppress(OSError):  # the working directory has been deleted; a write will say so
        _path = os.path.abspath(_path) if sys.platform == "win32" else os.path.join(os.getcwd(), _path)
    inherited = os.environ.get(_OWNER, "").split("|", 3)
    if len(inherited) == 4 and inherited[2] == setting and inherited[0].isdecimal():
        _path = inherited[3]
        if inherited[1] == (rank() or ""):
            _owner_pid = int(inherited[0])
    with contextlib.suppress(ValueError):  # a name that no file can have
        os.environ[_OWNER] = f"{_owner_pid}|{rank() or ''}|{setting}|{_path}"


def _is_child() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    was_spawned = multiprocessing is not None and multiprocessing.parent_process() is not None
    # torch.multiprocessing.spawn makes ranks, but so many workers inherit a rank that only the pid is unique.
    return os.getpid() != _owner_pid or was_spawned


def write(take_report: Callable[[], dict[str, Any]]) -> None:
    """Whatever goes wrong costs one warning, and never reaches the job."""
    global _has_complained
    path = _path
    if path is None:
        return
    # The report is taken under the lock, so an older one never replaces a newer one.
    with _lock:
        try:
            import json

            report = take_report()
            if _is_child() and not report["events"]:
                return  # or every DataLoader worker would leave a file
            suffix = os.getpid() if _is_child() else rank()
            if suffix is not None:
                stem, extension = os.path.splitext(path)
                path = f"{stem}.{suffix}{extension}"
            _replace(path, json.dumps(report, indent=2, default=str) + "\n")
            return
        except Exception as error:
            if _has_complained:
                return
            _has_complained, reason = True, getattr(error, "strerror", None) or str(error)
    _complain(f"[gpuguard] cannot write the report to {path}: {reason}")


def _complain(message: str) -> None:
    import logging

    from .render import encodable, printable

    logging.getLogger("gpuguard").warning("%s", encodable(printable(message), sys.stderr))


def _replace(name: str, text: str) -> None:
    from pathlib import Path

    from .files import write_whole

    path = Path(name)
    if path.exists() and not path.is_file():  # a rename would destroy /dev/null or a pipe
        path.write_text(text, encoding="ascii")
        return
    Path(os.path.realpath(path)).parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, text.encode("ascii"))
