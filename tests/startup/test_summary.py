"""`gpuguard run` sums up at the end, and the program keeps its signals, streams and status."""

import contextlib
import os
import signal
import sys
from pathlib import Path

import pytest

from tests.startup.support import this_environment

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals")
CHILD = """
import sys
from gpuguard._core.ladder import Fault
from gpuguard._diagnosis.catalogue import describe
getattr(Fault(describe('no-compiler'), 'triton', 'a kernel'), sys.argv[1])('so it went')
"""
LAUNCHER = """
import subprocess, sys
for _ in range(2): subprocess.run([sys.executable, 'child.py', sys.argv[1]], capture_output=sys.argv[2] == 'hidden')
sys.exit(int(sys.argv[3]))
"""


@pytest.fixture
def here(machine):
    return this_environment(machine())


@pytest.mark.parametrize(
    ("action", "output", "status", "ending"),
    [
        ("warn", "hidden", 3, "failed"),
        ("record_fallback", "hidden", 0, "ran more slowly"),
        ("record_fallback", "shown", 0, "ran more slowly"),
        ("warn", "hidden", 0, None),
        ("record_repair", "hidden", 3, None),
    ],
)
def test_what_the_pythons_found_is_summed_up_once(here, action, output, status, ending):
    here.write("child.py", CHILD)
    here.write("launcher.py", LAUNCHER)
    temporary = here.write("temporary/kept").parent
    ended, printed, errors = here.gpuguard("run", "launcher.py", action, output, status, env={"TMPDIR": temporary})
    assert (ended, printed, os.listdir(temporary)) == (status, "", ["kept"])
    summary = errors.partition(f"[gpuguard] The command {ending}")[2]
    assert (summary.count("no-compiler: "), errors.count("  fix:")) == ((1, 1) if ending else (0, 0)), errors


def kill_by_name(group, number):
    """As `pkill -f gpuguard` would."""
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getpgid(int(folder.name)) == group and b"gpuguard\0run" in (folder / "cmdline").read_bytes():
                os.kill(int(folder.name), number)


@linux_only
@pytest.mark.parametrize("send", [os.kill, getattr(os, "killpg", None), kill_by_name], ids=["pid", "group", "name"])
def test_a_signal_arrives_once(here, send):
    here.write(
        "job.py",
        "import signal\nboth = [signal.SIGUSR1, signal.SIGUSR2]\nsignal.pthread_sigmask(signal.SIG_BLOCK, both)\n"
        "print(flush=True)\nwhile signal.sigwait(both) == signal.SIGUSR1: print('got it', flush=True)",
    )
    with here.start(sys.executable, "-m", "gpuguard", "run", "job.py", start_new_session=True) as job:
        job.stdout.readline()
        send(job.pid, signal.SIGUSR1)
        assert job.stdout.readline() == "got it\n"
        job.send_signal(signal.SIGUSR2)
        assert (job.stdout.read(), job.wait(30)) == ("", 0)


@linux_only
def test_a_pipe_ends_when_the_program_closes_it(here):
    with here.start(sys.executable, "-m", "gpuguard", "run", "sh", "-c", "exec >&-; read word; exit $word") as job:
        assert job.stdout.read() == ""
        job.stdin.write("7\n")
        job.stdin.flush()
        assert job.wait(30) == 7
