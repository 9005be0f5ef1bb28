import json
import subprocess
import sys

import pytest

from gpuguard._diagnosis.commands import Shell
from gpuguard._machine.manager import Manager

AWKWARD = ["plain", "two words", "triton>=3.2,<3.3", "it's", '"; echo x; "', "$(id) `id` $HOME", "a\\", ""]
ECHO = "import json, sys; print(json.dumps(sys.argv[1:]))"


def test_the_systems_shell_hands_each_argument_over_unchanged():
    shell = Shell("cmd" if sys.platform == "win32" else "posix")
    line = shell.command(sys.executable, "-c", ECHO, *AWKWARD)
    assert json.loads(subprocess.run(line, shell=True, capture_output=True, check=True).stdout) == AWKWARD


def test_a_percent_sign_is_escaped_outside_the_quotes_for_cmd():
    assert Shell("cmd").quote("a %b") == '"a "^%"b"'


@pytest.mark.parametrize(
    ("shell", "expected"),
    [
        (Shell("posix", "/my env/python"), "'/my env/python' -m pip uninstall -y 'a<3'"),
        (Shell("cmd", r"C:\my env\python.exe"), r'"C:\my env\python.exe" -m pip uninstall -y "a<3"'),
        (Shell("powershell", r"C:\my env\python.exe"), r"& 'C:\my env\python.exe' -m pip uninstall -y 'a<3'"),
        (Shell("posix", "/env/python", Manager("uv")), "uv pip uninstall --python /env/python 'a<3'"),
    ],
)
def test_pip(shell, expected):
    assert shell.pip("uninstall", "-y", "a<3") == expected


@pytest.mark.parametrize(
    ("dialect", "name", "value", "expected"),
    [
        ("posix", "CC", "/a b/gcc", "export CC='/a b/gcc'"),
        ("cmd", "CC", r"C:\a & b\cl.exe", r'set "CC=C:\a & b\cl.exe"'),
        ("cmd", "CC", "%a%&b", "set CC=^%a^%^&b"),
        ("powershell", "CC", "it's $x", "$env:CC = 'it''s $x'"),
        ("powershell", "TRITON_PTXAS.EXE_PATH", "p", "${env:TRITON_PTXAS.EXE_PATH} = 'p'"),
    ],
)
def test_variables(dialect, name, value, expected):
    assert Shell(dialect).set_variable(name, value) == expected


def test_looking_for_pip_leaves_setuptools_working(machine):
    pytest.importorskip("_distutils_hack")
    program = (
        "from gpuguard._diagnosis.commands import this_shell; this_shell()\nimport distutils; print(distutils.__file__)"
    )
    assert "setuptools" in machine().python("-c", program).output
