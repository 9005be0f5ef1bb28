"""Whether an import that fails in a fresh Python also fails in this process.

A program may have made the package work: it defines a missing operator, stubs a module or loads a library first.
Only this process, or a fork of it, can tell.
"""

import contextlib
import importlib
import logging
import os
import signal
import sys
import tempfile
import warnings
import zlib
from pathlib import Path
from types import ModuleType

from gpuguard._core import policy, report_file
from gpuguard._core.errors import GuardError

from . import SEEKERS

CAN_FORK = sys.platform == "linux"
CRASHES = "importing it crashes Python"
IN_TRIAL = "_GPUGUARD_IN_TRIAL_IMPORT"
SECONDS = 60  # a fork can wait for ever on a lock that another thread held

_IRRELEVANT = {"gpuguard", *sys.stdlib_module_names}  # a first run's trial loads more of these than a later run


def agrees(module: str, failure: str) -> bool | None:
    """None: there is no telling. Another error than the fresh Python's may come of forking, and proves nothing."""
    if CAN_FORK:
        found = _import_in_fork(module)
    else:
        wants_torch = sys.modules.keys() & {"torch", *SEEKERS}  # else the program may have yet to set it up
        found = _import_here(module) if wants_torch and failure != CRASHES else None
    return None if found is None else found == failure or (bool(found) and CRASHES in (found, failure))


def program() -> list[object] | None:
    """What decides the state of this process: its command, its own code, and the modules and operators that it has.

    None at a prompt or in a notebook, where no file holds what has run.
    """
    main = sys.modules.get("__main__")
    if not (os.path.isfile(getattr(main, "__file__", "")) or "-c" in sys.orig_argv) or "IPython" in sys.modules:
        return None
    modules = sorted(sys.modules.copy().items())
    code = [(name, _own_code(module)) for name, module in modules if name.partition(".")[0] not in _IRRELEVANT]
    operators: list[str] = getattr(sys.modules.get("torch._C"), "_dispatch_get_all_op_names", list)()
    return [sys.orig_argv, code, sorted(operators)]


def _own_code(module: object) -> int | None:
    """A checksum, since torch writes a module to a new folder in each run. None for an installed module."""
    if issubclass(type(module), ModuleType):
        file = str(object.__getattribute__(module, "__dict__").get("__file__"))  # a lazy module would load if read
        if file.endswith(".py") and "site-packages" not in file and "dist-packages" not in file:
            with contextlib.suppress(OSError):
                return zlib.crc32(Path(file).read_bytes())
    return None


def failure_of(module: str) -> str:
    try:
        importlib.import_module(module)
    except Exception as error:
        original = error.__cause__ if isinstance(error, GuardError) and error.__cause__ else error
        return f"{type(original).__name__}: {original}".strip().splitlines()[0]
    return ""


def _import_here(module: str) -> str:
    before = set(sys.modules)
    with policy.entered(policy.Scope("a trial import", "off")):
        failure = failure_of(module)
    for name in sys.modules.keys() - before if failure else ():  # the program's own import is to fail the same way
        if name.partition(".")[0] == module.partition(".")[0]:
            del sys.modules[name]
    return failure


def _import_in_fork(module: str) -> str | None:
    assert sys.platform != "win32"
    with contextlib.suppress(OSError), tempfile.TemporaryFile() as answer:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about threads, which the alarm provides for
            child = os.fork()
        if child == 0:
            try:
                _detach()
                os.write(answer.fileno(), b"." + failure_of(module).encode(errors="replace"))
            finally:
                os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if -status in (signal.SIGABRT, signal.SIGSEGV):
            return CRASHES
        answer.seek(0)
        return written[1:].decode() if (written := answer.read()) else None
    return None


def _detach() -> None:
    """The fork says nothing, keeps no report, starts no trial of its own, and ends in time."""
    assert sys.platform != "win32"
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(nowhere, stream)
    sys.stdout = sys.stderr = os.fdopen(nowhere, "w", errors="replace")
    logging.disable()
    report_file.keep_at("")
    os.environ[IN_TRIAL] = "1"
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(SECONDS)
