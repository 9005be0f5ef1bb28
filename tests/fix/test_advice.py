"""What is printed for the steps that no installer takes, and what the command accepts and hides."""

import io
from dataclasses import replace
from pathlib import PurePosixPath, PureWindowsPath

import pytest

from gpuguard import _cli
from gpuguard._diagnosis.commands import Shell
from gpuguard._fix.edits import describe_edit, reverse_edit
from gpuguard._fix.output import FixError, Output
from gpuguard._machine.host import Compiler
from gpuguard._machine.python_origin import PythonOrigin
from gpuguard._toolchain.compiler_checks import check_compilers, check_python_headers
from tests.device.machines import POWERSHELL, linux, windows


@pytest.mark.parametrize(
    ("origin", "compiler", "headers"),
    [
        (PythonOrigin("debian"), "apt-get install build-essential", "apt-get install python3.12-dev"),
        (PythonOrigin("fedora"), "dnf install gcc gcc-c++", "dnf install python3.12-devel"),
        (
            PythonOrigin("debian", False),
            "apt-get install build-essential",
            "Copy include from a full Python 3.12 into /py",
        ),
        (
            PythonOrigin("", False, "/my env"),
            "conda install --prefix '/my env' --channel conda-forge gcc gxx",
            "conda install --prefix '/my env' --force-reinstall python=3.12",
        ),
    ],
    ids=["Debian", "Fedora", "portable", "conda"],
)
def test_a_compiler_and_headers_come_from_where_this_python_did(origin, compiler, headers):
    machine = linux(86, shell=Shell("posix", origin=origin))
    host = replace(machine.host, c=Compiler(), python_lacks=("include",), python_home=PurePosixPath("/py"))
    (no_compiler,), (no_headers,) = (check(machine.but(host=host)) for check in (check_compilers, check_python_headers))
    assert no_compiler.diagnosis.fix.splitlines()[-1] == compiler
    assert headers in no_headers.diagnosis.fix.splitlines()


def test_powershell_is_allowed_to_run_visual_studios_script():
    vcvars = PureWindowsPath(r"C:\VS\VC\Auxiliary\Build\vcvars64.bat")
    (finding,) = check_compilers(windows(86, host={"c": Compiler()}, system={"vcvars": vcvars}, shell=POWERSHELL))
    policy, script = finding.diagnosis.fix.splitlines()
    assert policy == "Set-ExecutionPolicy -Scope Process RemoteSigned -Force"
    assert script.startswith(r"C:\VS\Common7\Tools\Launch-VsDevShell.ps1")


@pytest.mark.parametrize(
    "text",
    [
        "Looking in https://ada:s3cret@host/simple",
        "https://s3cret@host",
        "https://ada:a@s3cret@host/",
        "(https://host/torch.whl?X-Amz-Signature=s3cret)",
        "https://host/t/s3cret/channel",
        "401 for the password s3cret/word",
        "https://ada:s3cret/word@host/simple",
        "token s3cret-of-uv was refused",
    ],
)
def test_credentials_are_hidden_in_every_form(text, monkeypatch):
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", "https://other.test https://ada:s3cret%2Fword@host/simple")
    monkeypatch.setenv("UV_INDEX_PRIVATE_PASSWORD", "s3cret-of-uv")
    assert "s3cret" not in Output(io.StringIO()).clean(text)


@pytest.mark.parametrize("index", ["ftp://ada:s3cret@host", "no such folder", "", "https://host/?s3cret"])
def test_a_bad_index_is_a_usage_error_that_is_not_repeated(index, capsys):
    with pytest.raises(SystemExit, match="2"):
        _cli.main(["fix", "--dry-run", "--torch-index", index])
    errors = capsys.readouterr().err
    assert "expected `none`" in errors
    assert "s3cret" not in errors


def test_an_edit_is_reversed_around_the_users_later_ones_and_keeps_no_credentials(tmp_path):
    file, old = tmp_path / "pyproject.toml", 'needs = ["torch==2.6.0", "own @ https://ada:s3cret@host/own.whl"]\n'
    file.write_bytes(old.encode())
    new = old.replace("2.6.0", "2.7.1")
    edit = describe_edit(file, new)
    assert "s3cret" not in repr(edit)
    with pytest.raises(FixError, match="holds credentials"):
        describe_edit(file, 'needs = ["torch==2.6.0", "own==1"]\n')
    file.write_bytes(f"# later\n{new}".encode())
    assert (reverse_edit(file, edit), file.read_text()) == (True, f"# later\n{old}")
    file.write_bytes(old.replace("2.6.0", "2.8.0").encode())
    assert (reverse_edit(file, edit), "2.8.0" in file.read_text()) == (False, True)
