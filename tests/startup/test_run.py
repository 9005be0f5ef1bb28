"""`gpuguard run`."""

import json
import os
import signal
import sys
import time
import zipfile

import pytest

from tests.support.machine import ROOT

from .support import (
    RECORD_A_FAULT,
    SAY_IF_GUARDED,
    empty_environment,
    environment_with_gpuguard,
    posix_only,
    this_environment,
)

SCRIPT = "import sys, helper\nprint(__name__, sys.argv[1:], 'gpuguard' in sys.modules)\nsys.exit(7)"
SELF_PORTRAIT = """
import atexit, pickle, sys
class Model: pass
atexit.register(lambda: print("saved", len(pickle.dumps(Model()))))
print(__name__, __file__, __package__, getattr(__spec__, "name", None), type(__loader__).__name__, sys.argv)
print(sys.path, sys.flags.optimize, sys._xoptions, sys.stdout.write_through, sys.stdin.read())
raise KeyError("the script's own")
"""
FORMS = [["my scripts/job.py"], ["-m", "job"], ["app"], ["app.zip"], ["job"]]


@pytest.fixture
def here(machine):
    return this_environment(machine())


@pytest.fixture
def portraits(here):
    for name in ("my scripts/job.py", "job.py", "app/__main__.py", "job"):
        here.write(name, SELF_PORTRAIT)
    with zipfile.ZipFile(here.folder / "app.zip", "w") as archive:
        archive.writestr("__main__.py", SELF_PORTRAIT)
    return here


@pytest.mark.parametrize("target", [["my scripts/train.py"], ["-m", "train"], ["--", "train.py"]])
def test_the_target_is_guarded_and_gets_all_its_arguments(here, target):
    for folder in ("", "my scripts/"):
        here.write(f"{folder}helper.py")
        here.write(f"{folder}train.py", SCRIPT)
    arguments = ["-m", "x", "--help", "--", "a b", "", '"']
    assert here.gpuguard("run", *target, *arguments) == (7, f"__main__ {arguments} True", "")


@pytest.mark.parametrize("target", FORMS)
def test_a_script_sees_and_prints_exactly_what_it_does_under_python(portraits, target):
    options = ["-O", "-X", "faulthandler"]
    plain = portraits.run(*options, "-u", *target, "x", input="piped")
    assert "saved" in plain[1]
    assert portraits.run(*options, "-um", "gpuguard", "run", *target, "x", input="piped") == plain


@pytest.mark.parametrize("target", FORMS)
def test_a_python_that_ignores_its_environment_runs_the_script_itself(machine, portraits, target):
    portraits.python = environment_with_gpuguard(machine()).python
    assert portraits.run("-E", "-m", "gpuguard", "run", *target)[:2] == portraits.run("-E", *target)[:2]


def test_a_tool_that_runs_the_command_still_sees_the_script(here):
    here.write("job.py", "def my_training_step(): pass\nmy_training_step()")
    assert "my_training_step" in here.run("-m", "cProfile", "-m", "gpuguard", "run", "job.py")[1]
    assert (here.folder / "report.json").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["absent.py"], "cannot open 'absent.py'"),
        (["absent"], "no such file or command"),
        (["-m", "absent"], "no module named 'absent'"),
    ],
)
def test_a_missing_target_is_a_usage_error(here, arguments, message):
    status, _, errors = here.gpuguard("run", *arguments)
    assert status == 2
    assert message in errors


def test_subprocesses_and_spawned_workers_are_guarded_but_only_once_they_need_it(here):
    here.write(
        "launcher.py",
        f"""
import multiprocessing, subprocess, sys
if __name__ == "__main__":
    print("gpuguard" in sys.modules, flush=True)
    subprocess.run([sys.executable, "-c", {SAY_IF_GUARDED!r}])
    multiprocessing.get_context("spawn").Process(target=exec, args=({SAY_IF_GUARDED!r},)).start()
""",
    )
    assert here.gpuguard("run", "python", "launcher.py", env={"PATH": ""}) == (0, "False\nTrue\nTrue", "")


@posix_only
@pytest.mark.parametrize(
    ("name", "first_line", "executable"),
    [
        ("./start", "#!/bin/sh", True),
        ("start", "#!/usr/bin/env sh\r", False),
        ("start.sh", "", False),
        ("bin/start", "", True),
    ],
)
def test_shell_scripts(here, name, first_line, executable):
    text = f'{first_line}\nyes | head -1; "{sys.executable}" -c "{SAY_IF_GUARDED}"; echo "$1"; exit 3\n'
    here.write(name, text, executable=executable)
    path = {"PATH": f"{here.folder / 'bin'}:{os.environ['PATH']}"}
    assert here.gpuguard("run", name.removeprefix("bin/"), "a b", env=path) == (3, "y\nTrue\na b", "")


@posix_only
def test_a_script_that_cannot_start_says_why(here):
    here.write("start", "#!/bin/sh\r\n", executable=True)
    status, _, errors = here.gpuguard("run", "./start")
    assert status == 126
    assert "Windows line break" in errors


@pytest.mark.skipif(sys.platform != "win32", reason="needs cmd")
@pytest.mark.parametrize("name", ["start_app.bat", "start_app"])
def test_batch_files(here, name):
    here.write("start_app.bat", f'@"{sys.executable}" -c "{SAY_IF_GUARDED}"\r\n@exit /b 3\r\n')
    assert here.gpuguard("run", name, env={"PATH": here.folder}) == (3, "True", "")


@pytest.mark.skipif(sys.platform != "win32", reason="Windows' statuses have 32 bits")
def test_the_status_of_a_crash_passes_through(here):
    assert here.gpuguard("run", sys.executable, "-c", "import os; os._exit(-1073741819)")[0] == 0xC0000005


@posix_only
@pytest.mark.parametrize(("number", "status"), [("SIGTERM", 5), ("SIGINT", -2), ("SIGKILL", -9)])
def test_signals_pass_through(here, number, status):
    handler = "signal.signal(signal.SIGTERM, lambda *_: sys.exit(5)); signal.signal(2, signal.default_int_handler)"
    here.write("job.py", f"import signal, sys, time; {handler}; print(flush=True); time.sleep(60)")
    with here.start(sys.executable, "-m", "gpuguard", "run", "job.py") as job:
        job.stdout.readline()
        job.send_signal(getattr(signal, number))
        assert job.wait(30) == status


def test_killing_the_command_kills_the_job(here):
    here.write("job.py", "import time; print(flush=True); time.sleep(120)")
    with here.start(sys.executable, "-m", "gpuguard", "run", "job.py") as job:
        job.stdout.readline()
        start = time.monotonic()
        job.kill()
        job.stdout.read()  # it ends when no process holds the pipe
    assert time.monotonic() - start < 100


@pytest.mark.parametrize("text", ["print('mine')", "raise OSError('mine')"])
def test_an_existing_sitecustomize_runs_as_before(here, text):
    here.write("custom/sitecustomize.py", text)
    env = {"PYTHONPATH": os.pathsep.join(map(str, [here.folder / "custom", ROOT]))}
    code = "import sys; print(getattr(sys.modules.get('sitecustomize'), '__file__', None), sys.path)"
    starts = [here.run("-c", command, env=env) for command in ("pass", code)]
    expected = ["\n".join(filter(None, parts)) for parts in zip(starts[0][1:], starts[1][1:], strict=True)]
    assert here.gpuguard("run", sys.executable, "-c", code, env=env) == (0, *expected)


@posix_only
def test_a_sitecustomize_that_comes_first_and_chains_to_ours_runs_once(here):
    chain = "from importlib.machinery import PathFinder as F; import sys, importlib.util as u; print('first')\n"
    chain += "s = F.find_spec('sitecustomize', sys.path[1:]); s.loader.exec_module(u.module_from_spec(s))"
    here.write("first/sitecustomize.py", chain)
    script = f'PYTHONPATH=first:$PYTHONPATH "{sys.executable}" -c "{SAY_IF_GUARDED}"'
    assert here.gpuguard("run", "sh", "-c", script) == (0, "first\nTrue", "")


def test_a_python_of_another_environment_is_guarded_and_gains_no_other_package(machine, here):
    other = empty_environment(machine())
    code = """
import importlib.util, sys
before = list(sys.path)
import mslk
print([name for name in ("rich", "packaging", "pynvml") if importlib.util.find_spec(name)], before == sys.path)
print(sys.modules["gpuguard"].diagnose("RuntimeError: Failed to find C compiler.")[0].code)
sys.modules["gpuguard"].check()
"""
    stay_out_of_the_checkout = {"PYTHONPATH": None}
    here.python = environment_with_gpuguard(machine()).python
    outcome = here.gpuguard("run", other.python, "-c", code, env=stay_out_of_the_checkout)
    assert outcome == (0, "[] True\nno-compiler", "")


def test_a_python_of_another_environment_can_import_gpuguard_before_any_library(machine, here):
    other = empty_environment(machine())
    code = "import gpuguard; print(gpuguard.diagnose('RuntimeError: Failed to find C compiler.')[0].code)"
    here.python = environment_with_gpuguard(machine()).python
    run = ("run", other.python, "-c")
    here.write("gpuguard/report.json")  # a folder of that name is no package
    assert here.gpuguard(*run, code, env={"PYTHONPATH": None}) == (0, "no-compiler", "")
    (other.site_packages / "gpuguard.py").write_text("print('its own')")
    assert here.gpuguard(*run, "import gpuguard", env={"PYTHONPATH": None}) == (0, "its own", "")


@pytest.mark.parametrize("loss", ["env={**os.environ, 'PYTHONPATH': '.'}", "'-I'"])
def test_a_child_that_loses_pythonpath_is_still_guarded(machine, loss):
    option, keyword = (f"{loss},", "") if loss.startswith("'") else ("", loss)
    code = f"import os, subprocess, sys; subprocess.run([sys.executable, {option} '-c', {SAY_IF_GUARDED!r}], {keyword})"
    environment = environment_with_gpuguard(machine())
    assert environment.gpuguard("run", environment.python, "-c", code) == (0, "True", "")


def test_the_pythons_of_one_job_do_not_overwrite_each_others_reports(here):
    here.write("step.py", RECORD_A_FAULT)
    launcher = "import subprocess, sys\nfor name in 'ab': subprocess.run([sys.executable, 'step.py', name])"
    temporary = dict.fromkeys(("TMPDIR", "TEMP"), here.folder)
    assert here.gpuguard("run", sys.executable, "-c", launcher, env=temporary)[0] == 0
    places = {path.name: json.loads(path.read_text())["events"][0]["where"] for path in here.folder.glob("report*")}
    assert places.pop("report.json") == ["a"]
    assert list(places.values()) == [["b"]]
    assert not list(here.folder.glob("gpuguard-ticket*"))
