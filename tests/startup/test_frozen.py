"""A program that PyInstaller has frozen."""

import os
import subprocess
import sys

import pytest

from tests.support.overlays import overlay

PYINSTALLER = ("pyinstaller==6.16.0", "pyinstaller-hooks-contrib==2025.9", "altgraph==0.17.5")
PROGRAM = """
import importlib.util
import gpuguard
from gpuguard._integrations import INTEGRATIONS

for each in INTEGRATIONS:
    for point in each.patch_points:
        assert importlib.util.find_spec(f"{each.package}.{point.function.partition(':')[0]}"), point

import ctypes

print("patched:", ctypes.CDLL.__init__.__code__.co_filename.endswith("loader.py"))
print(gpuguard.diagnose("ptxas fatal   : Value 'sm_120' is not defined for option 'gpu-name'")[0].code)
print([each.code for each in gpuguard.check()][:1])
"""


@pytest.mark.thorough
def test_it_finds_its_guards_and_tables(machine, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    build = ["-m", "PyInstaller", "--log-level", "ERROR", "--exclude-module", "numpy", "program.py"]
    env = machine(overlays=[overlay(*PYINSTALLER)]).environment()
    subprocess.run([sys.executable, *build], cwd=tmp_path, env=env, check=True)
    assert not (tmp_path / "dist" / "program" / "_internal" / "torch").exists()

    bare = {"PATH": os.defpath, "HOME": str(tmp_path), "_GPUGUARD_RAISE_OWN_BUGS": "1"}
    done = subprocess.run([tmp_path / "dist" / "program" / "program"], env=bare, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["patched: True", "ptxas-too-old-for-gpu", "['torch-missing']"], done.stderr
