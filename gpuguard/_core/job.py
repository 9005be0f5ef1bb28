"""What the processes of one job have said: a fix is printed once, and `gpuguard run` sums up at the end.

They share a folder, which is made only when there is something to say. Every `import gpuguard` loads this module.
"""

import atexit
import contextlib
import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

VARIABLE = "_GPUGUARD_JOB"  # the folder: a name among the temporary files, or under `gpuguard run` a whole path

_epoch = [""]


class Finding(NamedTuple):
    code: str
    action: str
    line: str
    message: str  # with the fix
    shown_on: str  # the stream that got the message, if any did


def join() -> None:
    """The first guarded process of a job names the folder, and removes it."""
    if VARIABLE not in os.environ:
        os.environ[VARIABLE] = new_name()
        owner, name = os.getpid(), os.environ[VARIABLE]
        atexit.register(lambda: remove(name) if os.getpid() == owner else None)


def forget() -> None:
    """From here on this process says everything anew."""
    _epoch[0] = new_name()


def new_name() -> str:
    return f"gpuguard-job-{os.urandom(12).hex()}"


def folder_of(name: str) -> str:
    import tempfile

    return os.path.join(tempfile.gettempdir(), name)


def remove(name: str) -> None:
    # Not `folder_of` at first: to find its folder, tempfile writes to it, which a healthy job must not.
    usual = (*map(os.environ.get, ("TMPDIR", "TEMP", "TMP")), "/tmp")
    for folder in (os.path.join(parent, name) for parent in usual if parent):
        with contextlib.suppress(OSError):
            for file in os.listdir(folder):
                os.unlink(os.path.join(folder, file))
            os.rmdir(folder)


def stream() -> str:
    """Names what this process's stderr leads to. A launcher may have thrown a child's away."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        found = os.fstat(sys.stderr.fileno())
        if found.st_ino:
            return f"{found.st_dev}-{found.st_ino}"
    return f"process-{os.getpid()}"


def is_first_to_say(text: str) -> bool:
    """Among the job's processes that write to this stream. In doubt, it is."""
    import hashlib

    name = hashlib.sha256(f"{_epoch[0]} {stream()} {text}".encode(errors="replace")).hexdigest()
    try:
        os.close(os.open(_file(name), os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    except (OSError, KeyError) as error:
        return not isinstance(error, FileExistsError)
    return True


def post(finding: Finding) -> None:
    """Leave it for the summary, if there is to be one."""
    import json

    if os.path.isabs(os.environ.get(VARIABLE, "")):
        with contextlib.suppress(OSError), open(_file(f"{os.getpid()}.jsonl"), "a", encoding="ascii") as file:
            file.write(json.dumps(finding) + "\n")


def findings(folder: str) -> Iterator[Finding]:
    import json
    from pathlib import Path

    for file in sorted(Path(folder).glob("*.jsonl"), key=os.path.getmtime):
        for line in file.read_bytes().splitlines():
            with contextlib.suppress(ValueError, TypeError):  # its process was killed while it wrote
                yield Finding(*json.loads(line))


def _file(name: str) -> str:
    os.makedirs(folder := folder_of(os.environ[VARIABLE]), 0o700, exist_ok=True)
    return os.path.join(folder, name)
