import json
import logging
import pickle
import sys
import threading

import pytest

import gpuguard
from gpuguard._core.containment import RAISE_OWN_BUGS, contained
from gpuguard._core.ladder import Fault
from gpuguard._diagnosis.catalogue import describe

FAULT = Fault(describe("no-compiler"), "triton", "Triton kernel add")
PRELUDE = """
import gpuguard, os, subprocess, sys
from gpuguard._diagnosis.catalogue import describe
from gpuguard._core.ladder import Fault
def fail(code="no-compiler", where="here"):
    Fault(describe(code), "triton", where).record_fallback("slower")
"""


def test_a_fault_is_said_once_and_counted(caplog):
    threads = [threading.Thread(target=FAULT.record_fallback, args=("slower",)) for _ in range(16)]
    with caplog.at_level(logging.WARNING, "gpuguard"):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    (message,) = caplog.messages
    assert message.startswith("[gpuguard] no-compiler: ")
    report = gpuguard.report()
    assert report["schema"] == 1
    assert [(e["code"], e["site"], e["action"], e["count"]) for e in report["events"]] == [
        ("no-compiler", "triton", "fell-back", 16)
    ]


def test_the_journal_does_not_grow_with_the_number_of_kernels():
    for number in range(1000):
        Fault(FAULT.diagnosis, "triton", f"kernel {number}").record_fallback("slower")
    assert len(json.dumps(gpuguard.report())) < 2000


@pytest.mark.parametrize(
    ("mode", "allowed"),
    [("fallback", {"record_repair", "record_fallback"}), ("repair", {"record_repair"}), ("strict", set())],
)
@pytest.mark.parametrize("step", ["record_repair", "record_fallback"])
def test_the_mode_says_where_the_ladder_ends(mode, allowed, step):
    gpuguard.configure(mode=mode)
    cause = OSError("the original")
    if step in allowed:
        getattr(FAULT, step)("how", cause)
        assert (
            gpuguard.report()["events"][0]["action"]
            == {"record_repair": "repaired", "record_fallback": "fell-back"}[step]
        )
    else:
        with pytest.raises(gpuguard.GuardError) as caught:
            getattr(FAULT, step)("how", cause)
        assert (caught.value.diagnosis, caught.value.__cause__) == (FAULT.diagnosis, cause)


@pytest.mark.parametrize(
    "replaced", [NotImplementedError, ImportError, KeyError, FileNotFoundError, UnicodeDecodeError, AssertionError]
)
def test_a_guard_error_is_also_what_it_replaces_even_after_pickling(replaced):
    error = Fault(FAULT.diagnosis, "triton", "here", type("Derived", (replaced,), {})).refusal("no")
    for each in (error, pickle.loads(pickle.dumps(error))):
        assert isinstance(each, gpuguard.GuardError)
        assert isinstance(each, replaced)
        assert each.diagnosis == FAULT.diagnosis
        assert str(each).startswith("[gpuguard] no-compiler")


def test_our_own_bug_is_stepped_around_in_production(monkeypatch):
    with pytest.raises(ZeroDivisionError), contained("triton", "a step"):
        _ = 1 / 0
    monkeypatch.delenv(RAISE_OWN_BUGS)
    with contained("triton", "a step"):
        _ = 1 / 0
    assert [event["code"] for event in gpuguard.report()["events"]] == ["guard-error"]
    with pytest.raises(KeyboardInterrupt), contained("triton", "a step"):
        raise KeyboardInterrupt


@pytest.mark.parametrize("encoding", ["gbk", "cp1252", "ascii"])
def test_a_message_survives_any_console_and_cannot_steer_it(machine, encoding):
    script = PRELUDE + r"fail(where='\u0418\u4e2d\U0001f600\x1b[2J')"
    output = machine(env={"PYTHONIOENCODING": f"{encoding}:strict"}).python("-c", script).output
    assert output.startswith("[gpuguard] no-compiler")
    assert r"\U0001f600\x1b[2J" in output


def test_the_file_is_written_on_each_new_event_and_at_exit(machine):
    assert machine().python("-c", PRELUDE + "fail(); fail(); os._exit(0)").events[0]["count"] == 1
    assert machine().python("-c", PRELUDE + "fail(); fail()").events[0]["count"] == 2


def test_ranks_and_children_write_their_own_files(machine):
    computer = machine(env={"GPUGUARD_REPORT": "out/run.json"})
    child = PRELUDE + "fail('ptxas-missing'); print('pid', os.getpid())"
    script = PRELUDE + f"os.chdir('..'); fail(); subprocess.run([sys.executable, '-c', {child!r}])"
    pid = computer.python("-c", script).output.split()[-1]
    ranked = computer.python("-c", PRELUDE + "fail('msvc-broken')", env={"RANK": 3})
    assert "on rank 3" in ranked.output
    codes = {path.name: json.loads(path.read_text())["events"][0]["code"] for path in computer.scratch.glob("out/*")}
    assert codes == {"run.json": "no-compiler", f"run.{pid}.json": "ptxas-missing", "run.3.json": "msvc-broken"}


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_forked_child_counts_its_own_events_without_repeating_the_message(machine):
    outcome = machine().python("-c", PRELUDE + "fail(); fail()\nif os.fork(): os.wait()\nelse: fail()")
    assert sorted(event["count"] for event in outcome.events) == [1, 2]
    assert outcome.output.count("[gpuguard]") == 1


def test_an_unwritable_report_is_said_once_and_the_job_goes_on(machine):
    computer = machine(env={"GPUGUARD_REPORT": "file/run.json"})
    (computer.scratch / "file").write_text("mine")
    outcome = computer.python("-c", PRELUDE + "fail(); fail('ptxas-missing')")
    assert outcome.output.count("cannot write the report") == 1
    assert (computer.scratch / "file").read_text() == "mine"


def test_a_kill_in_the_middle_of_a_write_leaves_the_last_report_whole(machine):
    script = """
fail()
def die_halfway(descriptor):
    os.ftruncate(descriptor, 50)
    os._exit(9)
os.fsync = die_halfway
fail("ptxas-missing")
"""
    outcome = machine().python("-c", PRELUDE + script, check=False)
    assert (outcome.status, outcome.actions) == (9, {("no-compiler", "fell-back")})


def test_a_second_fault_with_the_same_code_and_another_fix_is_kept(caplog):
    with caplog.at_level(logging.WARNING, "gpuguard"):
        for fix in ("install this", "install that", "install this"):
            Fault(describe("no-compiler", fix=fix), "triton", "here").record_fallback("slower")
    assert len(caplog.messages) == 2
    assert [(e["fix"], e["count"]) for e in gpuguard.report()["events"]] == [("install this", 2), ("install that", 1)]


def test_each_bug_of_ours_keeps_its_error_and_its_traceback(monkeypatch, caplog):
    monkeypatch.delenv(RAISE_OWN_BUGS)
    for error in (KeyError("first"), OSError("second")):
        with contained("triton", "a step"):
            raise error
    tracebacks = [event["evidence"]["traceback"] for event in gpuguard.report()["events"]]
    assert [text.splitlines()[-1] for text in tracebacks] == ["KeyError: 'first'", "OSError: second"]
    assert all("raise error" in message for message in caplog.messages)
    assert len(caplog.messages) == 2


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_fork_during_a_diagnosis_leaves_the_child_able_to_diagnose(machine):
    script = """
import gpuguard, logging, os, signal, threading
logging.disable()
def event():
    @gpuguard.guard(fallback=lambda: None)
    def fail():
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
    fail()
def spin():
    while True:
        event()
threading.Thread(target=spin, daemon=True).start()
for _ in range(10):
    if not (pid := os.fork()):
        signal.alarm(60)
        event()
        os._exit(0)
    print(os.waitpid(pid, 0)[1])
"""
    assert machine().python("-W", "ignore", "-c", script).output.split() == ["0"] * 10
