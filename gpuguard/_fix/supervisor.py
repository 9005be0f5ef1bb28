"""The parent of every program that `gpuguard fix` runs.

If `gpuguard fix` is killed, its installer must not go on writing while the next run restores the environment. This
process ends the command as soon as its own input closes, and holds the lock until the command has gone.
"""

import contextlib
import os
import signal
import subprocess
import threading
from pathlib import Path

import filelock

CANNOT_START = 127
INSTALLING, INSTALLED = "installing", "installed"  # empty files, whose times say until when an installer was at work
_HEARTBEAT_SECONDS = 0.1


def main(lock: str, record: str, *command: str) -> None:
    """`record` is the folder in which to note until when the command ran, or empty."""
    signal.signal(signal.SIGINT, lambda *_: None)  # not SIG_IGN, which the command would inherit
    with filelock.FileLock(lock):
        status = _supervise(record, command)
    os._exit(min(abs(status), 255))  # on Windows an orderly exit would wait for the read of the input


def _supervise(record: str, command: tuple[str, ...]) -> int:
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    except OSError as error:
        print(error, flush=True)
        return CANNOT_START
    threading.Thread(target=_end_with_input, args=(child,), daemon=True).start()
    while record:
        has_ended = child.poll() is not None
        with contextlib.suppress(OSError):
            Path(record, INSTALLING).touch()
            if has_ended:
                Path(record, INSTALLING).replace(Path(record, INSTALLED))
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_HEARTBEAT_SECONDS)
        if has_ended:
            break
    return child.wait()


def _end_with_input(child: subprocess.Popen[bytes]) -> None:
    os.read(0, 1)
    child.kill()
