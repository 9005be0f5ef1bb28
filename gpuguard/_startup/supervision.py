"""Waiting for a program on Linux, while its signals, its streams and its exit status stay its own."""

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

assert sys.platform == "linux"

_SET_PARENT_DEATH_SIGNAL, _SET_NAME = 1, 15  # PR_SET_PDEATHSIG, PR_SET_NAME
# Job control stops and continues the whole process group, so those signals keep their usual effect here.
_UNTOUCHED = {signal.SIGKILL, signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU, signal.SIGCONT}
_AWAITED = signal.valid_signals() - _UNTOUCHED
_SECONDS_TO_REACH_A_GROUP = 0.02


def continue_in_child(when_ended: Callable[[int], None]) -> None:
    """Return in a child, which is to become the program. This process waits for it, and then ends as it did."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # while it is ignored, no status can be had
    if (program := _fork()) == 0:
        signal.signal(signal.SIGCHLD, on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return
    # A reader must see the end of a pipe when the program closes it.
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    for descriptor in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    status = _wait(program)
    try:
        when_ended(status)
    finally:
        _end_with(status)


def _fork() -> int:
    """Killing this process kills the child, with the one signal that cannot be passed on."""
    parent = os.getpid()
    if (child := os.fork()) == 0:
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
    return child


def _wait(program: int) -> int:
    witness = _Witness()
    while True:
        number = signal.sigwait(_AWAITED)
        if number != signal.SIGCHLD:
            if not witness.has_had(number) or os.getpgid(program) != os.getpgrp():
                os.kill(program, number)
            continue
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:  # the first process of a container also inherits orphans
            if ended[0] == program:
                witness.end()
                return os.waitstatus_to_exitcode(ended[1])


class _Witness:
    """A signal for the whole group, such as Ctrl-C, has reached the program already. Only a third member can tell."""

    def __init__(self) -> None:
        (questions, self._ask), (self._answers, answer) = os.pipe(), os.pipe()
        self._pid = _fork()
        if self._pid == 0:
            os.close(2)
            _drop_our_name()
            while number := os.read(questions, 1):
                os.write(answer, b"y" if signal.sigtimedwait(list(number), _SECONDS_TO_REACH_A_GROUP) else b"n")
            os._exit(0)
        os.close(answer)

    def has_had(self, number: int) -> bool:
        os.write(self._ask, bytes([number]))
        return os.read(self._answers, 1) == b"y"

    def end(self) -> None:
        with contextlib.suppress(OSError):
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)


def _drop_our_name() -> None:
    """`pkill gpuguard` misses the program, so it must miss the witness too. The command line is changed in place."""
    ctypes.CDLL(None).prctl(_SET_NAME, b"signal-witness")
    with contextlib.suppress(OSError, ValueError), open("/proc/self/stat") as file:
        start, end = map(int, file.read().rpartition(")")[2].split()[45:47])  # arg_start, arg_end
        ctypes.memmove(start, ctypes.string_at(start, end - start).replace(b"gpuguard", b"witness "), end - start)


def _end_with(status: int) -> NoReturn:
    if status < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the program's
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)  # the first process of a container outlives this
    os._exit(128 - status if status < 0 else status)
