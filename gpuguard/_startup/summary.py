"""What `gpuguard run` says at the end of a command that failed or was slowed."""

import contextlib
import os
import signal
import sys

from gpuguard._core import job
from gpuguard._core.render import encodable, printable

_STOPS = (-signal.SIGINT, -signal.SIGTERM)


def sum_up(folder: str, status: int) -> None:
    """Each fault gets a line, or its whole message if this stream has not had that."""
    if not os.path.isdir(folder):
        return
    with contextlib.suppress(OSError):  # the status is the program's, also where stderr has been closed
        by_fault: dict[tuple[str, str], list[job.Finding]] = {}
        for found in job.findings(folder):
            if found.action == "fell-back" or (status and found.action != "repaired"):
                by_fault.setdefault((found.code, found.line), []).append(found)
        job.remove(folder)
        parts = [
            f"  {alike[0].line}" if any(each.shown_on == job.stream() for each in alike) else alike[0].message
            for alike in by_fault.values()
        ]
        if parts:
            ending = "ran more slowly than it could" if status == 0 else "was stopped" if status in _STOPS else "failed"
            text = "\n".join(["", f"[gpuguard] The command {ending}. Its Pythons found:", *parts])
            print(encodable(printable(text), sys.stderr), file=sys.stderr, flush=True)
