"""What the scenarios about caches share: fresh folders, ways to spoil a file, and real file systems that refuse."""

import contextlib
import ctypes
import os
import sys
import tempfile
from pathlib import Path

import pytest

import gpuguard
from gpuguard._core import journal
from tests.jobs.scenarios import actions

SPOILERS = {
    "emptied": lambda content: b"",
    "halved": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: content[: len(content) // 2].ljust(len(content), b"\0"),
    "replaced": lambda content: b"\x81\x8d garbage",
}
READ_ONLY, NOEXEC, _REMOUNT, _PRIVATE_TREE = 1, 8, 32, 0x44000
_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000


def new_folder():
    return Path(tempfile.mkdtemp(prefix="", dir=os.getcwd()))


def start_job(**caches):
    """What a new process would find: the user's variables, and no events."""
    os.environ.update({variable: str(folder) for variable, folder in caches.items()})
    journal.clear()


def new_private_folder():
    os.environ["XDG_CACHE_HOME"] = os.environ["LOCALAPPDATA"] = str(new_folder())
    return Path(os.environ["LOCALAPPDATA"], "gpuguard")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def spoil(folder, pattern, how):
    """Replace the files, since a module that is loaded must not change under this process."""
    paths = list(Path(folder).rglob(pattern))
    assert paths, pattern
    for path in paths:
        content = SPOILERS.get(how, how)(path.read_bytes())
        path.unlink()
        path.write_bytes(content)


def was_repaired(*codes):
    assert actions() == {(code, "repaired") for code in codes}, str(gpuguard.report()["events"])


@contextlib.contextmanager
def refused(code):
    with pytest.raises(gpuguard.GuardError) as caught, gpuguard.guard(mode="strict"):
        yield
    assert caught.value.diagnosis.code == code


def keep_mounts_to_this_process():
    """False where the system does not allow it."""
    libc, user, group = ctypes.CDLL(None), os.getuid(), os.getgid()
    if libc.unshare(_NEW_MOUNTS):
        if libc.unshare(_NEW_MOUNTS | _NEW_USERS):
            return False
        try:
            for name, line in (("setgroups", "deny"), ("uid_map", f"0 {user} 1"), ("gid_map", f"0 {group} 1")):
                Path("/proc/self", name).write_text(line)
        except OSError:
            return False
    return libc.mount(None, b"/", None, _PRIVATE_TREE, None) == 0


def mount(flags=0, size="64m", *, again=None):
    """Return a folder with a file system of its own, or change the flags of one."""
    assert keep_mounts_to_this_process()
    folder, flags = again or new_folder(), flags | (_REMOUNT if again else 0)
    assert ctypes.CDLL(None).mount(b"tmpfs", bytes(folder), b"tmpfs", flags, f"size={size}".encode()) == 0
    return folder


_failures = []


@contextlib.contextmanager
def failing(event, make_error):
    """Python's own file calls fail where `make_error(*arguments)` returns an error, as the system would fail them."""
    _failures.append((event, make_error))
    try:
        yield
    finally:
        _failures.pop()


def _fail_on_demand(event, arguments):
    for awaited, make_error in _failures:
        if event == awaited and (error := make_error(*arguments)):
            raise error


sys.addaudithook(_fail_on_demand)
