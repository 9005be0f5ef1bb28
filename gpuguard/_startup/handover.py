"""Giving this process over to a program, so that its signals, its streams and its exit status are the program's."""

from __future__ import annotations

import errno
import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence

Ending = Callable[[int], None] | None  # gets the exit status, on Linux and Windows

if sys.platform == "win32":
    import ctypes
    import subprocess
    from ctypes import wintypes

    _EXTENDED_LIMITS = 9  # JobObjectExtendedLimitInformation
    _KILL_ON_JOB_CLOSE, _BREAKAWAY_OK, _SILENT_BREAKAWAY_OK = 0x2000, 0x800, 0x1000

    class _Limits(ctypes.Structure):
        """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, of which only the flags are set."""

        _fields_ = (
            ("time_limits", ctypes.c_int64 * 2),
            ("flags", wintypes.DWORD),
            ("working_set", ctypes.c_size_t * 2),
            ("process_limit", wintypes.DWORD),
            ("affinity", ctypes.c_size_t),
            ("classes", wintypes.DWORD * 2),
            ("io_counters", ctypes.c_uint64 * 6),
            ("memory", ctypes.c_size_t * 4),
        )

    def hand_over(command: Sequence[str], env: Mapping[str, str], when_ended: Ending = None) -> int:
        """Windows' exec returns to the shell at once, so wait for a child. The console sends it Ctrl-C itself."""
        for number in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(number, lambda *_: None)
        with subprocess.Popen(command, env=env, close_fds=False) as child:
            _end_with_this_process(child._handle)  # type: ignore[attr-defined]
        if when_ended:
            when_ended(child.returncode)
        return ctypes.c_int32(child.returncode).value  # `sys.exit` takes a signed status, and 0xC0000005 is not one

    def _end_with_this_process(process: int) -> None:
        """Killing us then kills the child. What the child starts is left alone, as it would be without us."""
        kernel = ctypes.WinDLL("kernel32")
        kernel.CreateJobObjectW.restype = wintypes.HANDLE
        job = wintypes.HANDLE(kernel.CreateJobObjectW(None, None))
        limits = _Limits(flags=_KILL_ON_JOB_CLOSE | _BREAKAWAY_OK | _SILENT_BREAKAWAY_OK)
        if kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits)):
            kernel.AssignProcessToJobObject(job, wintypes.HANDLE(process))

else:

    def hand_over(command: Sequence[str], env: Mapping[str, str], when_ended: Ending = None) -> int:
        if sys.platform == "linux" and when_ended:
            from .supervision import continue_in_child

            continue_in_child(when_ended)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program would inherit that
            signal.signal(number, signal.SIG_DFL)
        try:
            os.execvpe(command[0], list(command), env)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
        os.execve("/bin/sh", ["sh", *command], env)  # as a shell does with a script that has no #! line
