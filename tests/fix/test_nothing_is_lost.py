"""Failures, interruptions and undoing. The old builds are in no index, so only the record can bring them back."""

import json
import os
import signal
import sys

import pytest

from tests.fix import wheels
from tests.fix.support import hanging_probe, linux_only, serving, wait_for
from tests.fix.wheels import write_index, write_wheel

OLD, NEW = "2.6.0+cu124", "2.7.1+cu128"


@pytest.fixture
def box(sandbox):
    box = sandbox()
    box.install(*wheels.stack(box.old, OLD, "torchvision"))
    box.before = box.snapshot()
    return box


def test_a_failed_check_or_download_changes_nothing(box):
    wheels.stack(box.index, NEW, "torchvision", source="def probe(): raise SystemExit('error: wrong values')")
    assert "wrong values" in box.fix("--yes", status=1)
    assert (box.snapshot(), box.records()) == (box.before, [])
    wheels.stack(box.index, NEW, "torchvision", requires=["sympy"])
    write_wheel(box.index, "sympy", "1.0", {}).write_bytes(b"cut short")
    assert "failed with status" in box.fix("--yes", status=1)
    assert (box.snapshot(), box.records()) == (box.before, [])


@linux_only
def test_a_wheel_that_is_not_the_build_that_its_name_promises_is_taken_back(box):
    wheels.stack(box.index, NEW, "torchvision", files={"torch/include/ATen/cuda/CUDAConfig.h": "code=sm_90"})
    assert "torch-lacks-gpu-arch" in box.fix("--yes", status=1).partition("The doctor still finds")[2]
    assert box.snapshot() == box.before


@linux_only
@pytest.mark.parametrize("stop", ["Ctrl-C", "SIGTERM"])
def test_an_interruption_changes_nothing_and_a_second_run_waits_its_turn(box, stop):
    wheels.stack(box.index, NEW, "torchvision", source=hanging_probe(box.folder / "checking"))
    options = {"start_new_session": True, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with box.start(*box.command("--yes"), options=options) as process:
        wait_for((box.folder / "checking").exists, process)
        if stop == "Ctrl-C":
            assert "Another `gpuguard fix` is at work" in box.fix("--undo", "--yes", status=1)
            os.killpg(process.pid, signal.SIGINT)
        else:
            process.terminate()
        process.communicate()
    assert (process.returncode, box.snapshot(), box.records()) == (130, box.before, [])


def test_after_a_kill_the_next_run_offers_to_restore_and_keeps_what_came_since(box):
    wheels.stack(box.index, NEW, "torchvision", source=hanging_probe(box.folder / "checking"))
    with box.start(*box.command("--yes")) as process:
        wait_for((box.folder / "checking").exists, process)
        process.kill()
    # What an installer leaves when it is killed itself: files without a list, and pip's parked copies.
    next(box.site.glob("torch-*.dist-info/RECORD")).unlink()
    (box.site / "~orchvision").mkdir()
    (box.site / "~orchvision" / "__init__.py").touch()
    box.install(write_wheel(box.old, "later", "1.0", {"later/__init__.py": ""}))
    assert f"restore torch {OLD}" in box.fix(status=1)
    box.fix("--undo", "--yes")
    assert {path: digest for path, digest in box.snapshot().items() if "later" not in str(path)} == box.before
    assert (box.versions()["later"], box.records()) == ("1.0", [])


@linux_only
def test_a_killed_runs_installer_ends_and_the_next_run_restores_and_fixes(box):
    wheels.stack(box.index, NEW, "torchvision")
    write_index(box.index)
    with serving(box.index) as server:
        box.env = {"UV_DEFAULT_INDEX": f"http://{server.address}"}
        server.stall.set()
        with box.start(*box.command("--yes")) as process:
            wait_for(server.stalled.is_set, process)
            process.kill()
        assert server.hung_up.wait(60)
        server.stall.clear()
        assert "was cut off" in box.fix("--yes")
    assert box.versions()["torch"] == NEW


@linux_only
@pytest.mark.parametrize("room", [300, 100_000], ids=["for the record", "for the wheel"])
def test_without_room_nothing_changes(box, room):
    """A limit on the size of files fails the same writes as a full disk, and needs no rights."""
    import resource

    wheels.stack(box.index, NEW, "torchvision", files={"torch/lib/data": bytes(200_000)})
    box.fix("--dry-run")  # uv's cache gets what planning needs
    options = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))}
    box.fix("--yes", status=1, options=options, PYTHONDONTWRITEBYTECODE="1")
    assert (box.snapshot(), box.records()) == (box.before, [])


@linux_only
def test_undo_loses_no_later_work_and_reads_only_its_own_schema(box):
    wheels.stack(box.index, NEW, "torchvision", requires=["sympy"])
    write_wheel(box.index, "sympy", "1.0", {"sympy/__init__.py": ""})
    box.fix("--yes")
    (record,) = box.records()
    stored = record.read_text()
    assert json.loads(stored)["after"]["torch"] == NEW
    for text, words in (
        (stored.replace('"schema": 1', '"schema": 2'), "Upgrade gpuguard"),
        (stored[:50], "is damaged"),
    ):
        record.write_text(text)
        assert words in box.fix("--undo", "--yes", status=1)
    record.write_text(stored)

    box.install(
        "--no-deps", write_wheel(box.old, "torchvision", "9.0", {}), write_wheel(box.old, "later", "1", {}, ["sympy"])
    )
    assert "torchvision has changed since the fix" in box.fix("--undo", "--yes", status=1)
    box.succeed(box.variables()["UV"], "pip", "uninstall", "--python", box.python, "torchvision")
    moved = box.home.parent.rename(box.folder / "moved")  # as a portable application is
    box.home, box.python, box.site = (
        moved / path.relative_to(box.home.parent) for path in (box.home, box.python, box.site)
    )
    box.fix("--undo", "--yes")
    assert box.versions().items() >= {"torch": OLD, "torchvision": "0.21.0+cu124", "sympy": "1.0", "later": "1"}.items()
    assert "no fix to undo" in box.fix("--undo", "--yes", status=1)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_on_a_terminal_it_asks(box):
    import pty

    wheels.stack(box.index, NEW, "torchvision")
    for answer, status, torch in (("\n", 1, OLD), ("Y\n", 0, NEW)):
        ours, theirs = pty.openpty()
        with box.start(*box.command(), options={"stdin": theirs, "stdout": theirs}) as process:
            os.close(theirs)
            os.write(ours, answer.encode())
            with pytest.raises(OSError, match="Input/output"):  # how the end of a terminal's output is told
                list(iter(lambda terminal=ours: os.read(terminal, 4096), b""))
            assert "Go ahead? [y/N]" in process.communicate()[1]
        os.close(ours)
        assert (process.returncode, box.versions()["torch"]) == (status, torch)
