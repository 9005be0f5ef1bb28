"""What an undo, and the run after a kill, must neither lose nor leave unsaid."""

import contextlib
import errno
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from gpuguard._fix import placement, restoring
from gpuguard._fix.environment import Environment
from gpuguard._fix.output import FixError, Output
from gpuguard._fix.proposal import Proposal
from gpuguard._fix.record import latest
from gpuguard._fix.sources import Download
from tests.fix import wheels
from tests.fix.support import UV, hanging_probe, linux_only, wait_for
from tests.fix.wheels import write_index, write_wheel

OLD, NEW = "2.6.0+cu124", "2.7.1+cu128"
# The files of a small environment, as the code of release 1090551 left them: after a fix, and after a killed one.
RELEASED = json.loads(Path(__file__).with_name("release_1090551.json").read_bytes())

pytestmark = linux_only


@pytest.fixture
def box(sandbox):
    box = sandbox()
    box.install(*wheels.stack(box.old, OLD))
    return box


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def kill_when(box, condition, **variables):
    with box.start(*box.command("--yes"), options={"start_new_session": True}, **variables) as process:
        wait_for(condition, process)
        os.killpg(process.pid, signal.SIGKILL)


def kept(box):
    return {path.relative_to(folder).as_posix() for folder in box.home.glob(".*/kept-*") for path in folder.rglob("*")}


def test_after_a_kill_the_users_own_builds_and_folders_are_never_deleted(box):
    box.install(write_wheel(box.old, "numpy", "1.26.4", {"numpy/__init__.py": ""}))
    wheels.stack(box.index, NEW, source=hanging_probe(box.folder / "checking"))
    kill_when(box, (box.folder / "checking").exists)
    own = ["torch_scatter/__init__.py", "torch_scatter-2.1.2.egg-info/PKG-INFO", "cuda_ops/a.py", "triton/my_patch.py"]
    own = [write(box.site / name, "mine") for name in own]
    for name, wheel in (
        ("numpy", write_wheel(box.old, "numpy", "2.3.0", {"numpy/__init__.py": ""})),
        ("torch", write_wheel(box.old, "torch", "2.9.1+mine", wheels.torch_files("2.9.1+mine"))),
    ):
        box.install(wheel)
        now = box.snapshot()
        for undo in ((), ("--undo",)):
            assert f"{name} has changed since the fix" in box.fix(*undo, "--yes", status=1)
        assert box.snapshot() == now
        box.succeed(UV, "pip", "uninstall", "--python", box.python, name)
    (box.site / "triton/__init__.py").unlink()
    write(box.site / "triton/__init__.py", "# edited by hand")
    assert "Files of triton may not be the fix's" in box.fix("--undo", "--yes")
    assert [path.read_text() for path in own] == ["mine"] * 4
    assert box.versions().items() >= {"torch": OLD, "numpy": "1.26.4"}.items()
    assert kept(box) == {"triton", "triton/__init__.py"}


def test_after_a_kill_the_new_dependencies_go_although_torch_had_not_come_yet(box):
    """The installer is uv, followed by what a slower one would be killed in the middle of."""
    before = box.snapshot()
    wheels.stack(box.index, NEW, requires=["optree"])
    write_wheel(box.index, "optree", "1", {"optree/__init__.py": ""})
    slow = f"""#!/bin/sh
case "$*" in *--dry-run*|*compile*) ;; *install*torch=*)
  '{UV}' pip install -q --python '{box.python}' optree
  mkdir '{box.site}/half'; touch '{box.site}/half/a.py' '{box.folder}/installing'; sleep 100
esac
exec '{UV}' "$@"
"""
    write(box.folder / "uv", slow).chmod(0o755)
    kill_when(box, (box.folder / "installing").exists, UV=box.folder / "uv")
    box.fix("--undo", "--yes")
    assert (box.snapshot(), kept(box)) == (before, {"half", "half/a.py"})


def test_an_undo_brings_back_a_neighbour_that_was_overwritten_and_names_what_it_breaks(box):
    box.succeed(UV, "pip", "uninstall", "--python", box.python, "triton")
    nightly = {"triton/__init__.py": "__version__ = '3.2.0'  # nightly", "triton/_C/libtriton.so": wheels.LIBRARY}
    box.install(write_wheel(box.old, "other-triton", "3.2.0", nightly), write_wheel(box.old, "sympy", "1.13", {}))
    before = box.snapshot()
    wheels.stack(box.index, NEW, requires=["sympy>=1.14"])
    write_wheel(box.index, "sympy", "1.14", {})
    box.fix("--yes")
    native = {"later_ops/_C.so": wheels.LIBRARY + b"libc10.so"}
    box.install(
        write_wheel(box.old, "later-solver", "1", {}, ["sympy>=1.14"]), write_wheel(box.old, "later-ops", "1", native)
    )
    solver, ops = box.fix("--undo", "--dry-run", "--json")["warnings"]
    assert solver == "later-solver requires sympy>=1.14, which is left at 1.13."
    assert ops.startswith("later-ops came after the fix and is compiled against torch")
    box.fix("--undo", "--yes")
    assert {path: digest for path, digest in box.snapshot().items() if "later" not in str(path)} == before


def test_an_undo_says_that_a_lock_which_has_changed_still_names_the_fixs_torch(sandbox):
    box = sandbox()
    wheels.stack(box.index, OLD)
    write_wheel(box.index, "tiny", "1", {})
    write_index(box.index)
    project = '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.10"\ndependencies = ["torch>=2.4"]\n'
    write(box.home.parent / "pyproject.toml", project)
    box.succeed(UV, "sync")
    wheels.stack(box.index, NEW)
    box.fix("--yes")
    box.succeed(UV, "add", "tiny")
    output = box.fix("--undo", "--yes")
    assert "as they were" not in output
    box.succeed(UV, "lock", *output.partition("run: uv lock")[2].splitlines()[0].split())
    box.succeed(UV, "sync")
    assert box.versions().items() >= {"torch": OLD, "tiny": "1"}.items()


def test_an_undo_writes_nothing_so_a_full_disk_cannot_stop_it(box):
    import resource

    before = box.snapshot()
    wheels.stack(box.index, NEW)
    box.fix("--yes")
    options = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))}
    box.fix("--undo", "--yes", options=options, PYTHONDONTWRITEBYTECODE="1")
    assert (box.snapshot(), box.records()) == (before, [])


def test_an_undo_passes_over_bytecode_that_it_may_not_touch_and_can_be_cut_off_anywhere(box, monkeypatch):
    before = box.snapshot()
    wheels.stack(box.index, NEW)
    box.fix("--yes")
    assert list(box.site.glob("torch/__pycache__/*.pyc"))
    environment, calls = Environment(box.home, (box.site,)), []

    def failing(original):
        def call(path, *arguments, **options):
            if "__pycache__" in str(path):  # root, as which tests may run, is denied nothing
                raise PermissionError(errno.EACCES, "Permission denied")
            if Path(path).is_relative_to(box.site) or arguments:
                calls.append(path)
                if len(calls) % 4 == 0:
                    raise OSError(errno.EIO, "cut off")
            return original(path, *arguments, **options)

        return call

    latest(environment.records).begin_undo()
    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", failing(os.unlink))
        patch.setattr(os, "rename", failing(os.rename))
        for _ in range(100):
            if record := latest(environment.records):
                assert record.is_cut_off
                with contextlib.suppress(FixError):
                    restoring.go_back(record, environment, record.scope, Output(sys.stdout))
    assert len(calls) > 20
    assert (box.snapshot(), kept(box)) == (before, set())


def test_an_undo_that_could_not_restore_deletes_nothing(box):
    wheels.stack(box.index, NEW)
    box.fix("--yes")
    (record,), fixed = box.records(), box.snapshot()
    whole = json.loads(record.read_bytes())
    for damaged in ({k: v for k, v in whole.items() if k != "files"}, whole | {"scope": "torch"}, whole | {"state": 1}):
        record.write_text(json.dumps(damaged))
        with pytest.raises(FixError, match="is damaged"):
            latest(record.parents[1])
    record.write_text(json.dumps(whole))
    shutil.rmtree(record.with_name("saved"))  # as a user does who wants the room
    assert "Saved files have gone" in box.fix("--undo", "--yes", status=1)
    assert box.snapshot() == fixed


def test_in_a_container_saving_counts_as_a_copy(box, monkeypatch):
    environment = Environment(box.home, (box.site,))
    write(box.site / "torch" / "large", "x" * 2_000_000)
    proposal = Proposal(environment.packages(), downloads=[Download("torch", f"torch=={NEW}")])
    monkeypatch.setattr(shutil, "disk_usage", lambda _: type("Usage", (), {"free": 1_000_000}))
    monkeypatch.setattr(placement, "installed_distributions", dict)
    for kind, reason in (("ext4", ""), ("overlay", "a backup and the new builds need about 2 MB, and 1 MB are free")):
        mounts = f"disk / ext4 rw 0 0\nimage {str(box.home).replace(' ', chr(92) + '040')} {kind} rw 0 0\n"
        monkeypatch.setattr(placement, "read_text", lambda _, mounts=mounts: mounts)
        assert placement.for_plan(proposal, environment) == reason


@pytest.mark.parametrize("state", ["done", "started"])
def test_a_record_of_release_1090551_can_be_undone(sandbox, state):
    box, python = sandbox(), "python{}.{}".format(*sys.version_info)

    def files(name):
        return {box.home / path.replace("python3.11", python): text for path, text in RELEASED[name].items()}

    for path, text in sorted(files(state).items(), key=lambda item: item[0].name == "record.json"):
        write(path, text.replace("python3.11", python))
    if state == "started":
        assert "does not tell its work from later installs" in box.fix("--yes", status=1)
    box.fix("--undo", "--yes")
    found = {path for path in box.site.rglob("*") if path.is_file() and path.suffix != ".pth"}
    assert (found, box.records()) == (set(files("before")), [])
    assert all(path.read_text() == text for path, text in files("before").items() if path.suffix == ".py")
    assert ("torch/version.py" in kept(box)) == (state == "started")
