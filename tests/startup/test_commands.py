"""What holds for every command."""

import json
import subprocess
import sys

import pytest

from gpuguard._cli import COMMANDS

from .support import posix_only, this_environment

EVENT = {"code": "no-compiler", "site": "compile", "action": "fell-back", "count": 1}


@pytest.fixture
def here(machine):
    return this_environment(machine())


@pytest.mark.parametrize(
    "command",
    [
        ["-m", "gpuguard", "report", "report.json"],
        ["-m", "gpuguard", "doctor", "--json"],
        ["-m", "gpuguard", "--help"],
        ["-m", "gpuguard", "run", "absent.py"],
        ["-m", "gpuguard", "run", sys.executable, "-c", "pass"],
        ["-m", "cProfile", "-m", "gpuguard", "report", "report.json"],
    ],
    ids=["report", "doctor", "help", "a failed run", "run", "profiled"],
)
def test_a_command_leaves_the_jobs_report_alone(here, command):
    text = json.dumps({"schema": 1, "events": [EVENT]})
    here.write("report.json", text)
    here.run(*command, env=dict.fromkeys(("TMPDIR", "TEMP"), here.folder))
    assert [path.read_text() for path in here.folder.glob("report*")] == [text]


@pytest.mark.parametrize("start", [["-m", "gpuguard"], ["-umgpuguard"]])
@pytest.mark.parametrize("variable", ["GPUGUARD_MODE", "GPUGUARD_PROVIDE"])
def test_a_misspelt_setting_is_one_line(here, start, variable):
    status, output, errors = here.run(*start, "doctor", env={variable: "stirct"})
    assert (status, output, errors.count("\n")) == (2, "", 0)
    assert errors.startswith(f"gpuguard: {variable}: 'stirct' is not one of")


def test_a_program_under_dash_m_that_imports_gpuguard_still_raises(here):
    here.write("app/__init__.py", "import gpuguard")
    assert "ValueError: GPUGUARD_MODE" in here.run("-m", "app.main", "gpuguard", env={"GPUGUARD_MODE": "on"})[2]


@pytest.mark.parametrize("command", [["report", "big.json"], ["explain", "no-compiler"], ["doctor"], ["--help"]])
def test_a_closed_pipe_ends_a_command_quietly(here, command):
    here.write("big.json", json.dumps({"schema": 1, "events": [EVENT | {"code": str(n)} for n in range(9999)]}))
    with here.start(sys.executable, "-m", "gpuguard", *command, env={"PYTHONUNBUFFERED": None}) as process:
        process.stdout.close()
        assert process.stderr.read() == ""


@posix_only
def test_a_full_disk_is_one_line(here):
    with open("/dev/full", "w") as full:
        process = here.start(sys.executable, "-m", "gpuguard", "explain", "no-compiler", stdout=full)
    assert (process.communicate()[1], process.returncode) == ("gpuguard: No space left on device\n", 1)


def test_a_command_loads_only_its_own_module_and_each_has_help(here):
    code = f"""
import contextlib, sys
from gpuguard._cli import main
for name in {list(COMMANDS)}:
    before = set(sys.modules)
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
    new = {{module for module in set(sys.modules) - before if module.startswith("gpuguard._cli.")}}
    assert new <= {{f"gpuguard._cli.{{name}}", "gpuguard._cli.options"}}, new
"""
    status, output, errors = here.run("-c", code)
    assert (status, output.count("usage: gpuguard"), errors) == (0, len(COMMANDS), "")


@posix_only
def test_a_report_path_that_is_a_loop_of_links_costs_one_warning(here):
    (here.folder / "report.json").symlink_to("report.json")
    code = "import gpuguard; gpuguard.configure(report='report.json'); print('went on')"
    status, output, errors = here.run("-c", code)
    assert (status, output, errors.count("\n")) == (0, "went on", 0)
    assert "cannot write the report" in errors
    assert (here.folder / "report.json").is_symlink()


@posix_only
def test_a_deleted_working_directory_does_not_stop_the_import(here):
    script = f'mkdir gone; cd gone; rmdir ../gone; "{sys.executable}" -c "import gpuguard"'
    done = subprocess.run(["sh", "-c", script], cwd=here.folder, env=here.machine.environment({"GPUGUARD_REPORT": "r"}))
    assert done.returncode == 0
