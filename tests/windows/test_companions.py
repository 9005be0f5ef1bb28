"""The packages and DLLs around torch, under Windows' own loader."""

import os
import shutil
import sys
from pathlib import Path

from gpuguard._machine.cuda_wheels import wheel_libraries
from gpuguard._packages.ctranslate2.guard import needed_libraries, out_of_reach
from tests.companions.sites import ALONE, install, write


def place_dll(path, padding=0):
    """Any real DLL serves: the loader goes by the name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(sys.base_prefix, "python3.dll"), path)
    with path.open("ab") as file:
        file.write(bytes(padding))
    return path


def test_a_wheels_dll_is_found_by_name_and_a_broken_package_is_hidden(machine, tmp_path):
    place_dll(tmp_path / "nvidia/cublas/bin/cublas64_12.dll")
    install(tmp_path, "torch", "2.8.0", {"torch/version.py": "__version__ = '2.8.0+cu128'\ncuda = '12.8'"})
    broken = {"torchaudio/__init__.py": "import ctypes; ctypes.CDLL(__file__)"}
    install(tmp_path, "torchaudio", "2.6.0", broken, ["torch==2.6.0"])
    script = "import gpuguard, torch, ctypes, importlib.util as u; ctypes.CDLL('cublas64_12.dll'); "
    outcome = machine(overlays=[tmp_path], env=ALONE).python("-c", script + "assert not u.find_spec('torchaudio')")
    assert outcome.actions == {("cuda-library-conflict", "repaired"), ("extension-abi-mismatch", "fell-back")}
    assert "torchaudio==2.8.0+cu128" in outcome.output


def test_ctranslate2_is_given_what_path_lacks_or_shadows(tmp_path, monkeypatch):
    site, toolkit = write(tmp_path / "site", {"ctranslate2/cudnn64_9.dll": ""}), tmp_path / "toolkit"
    own = [place_dll(site / "torch/lib" / name) for name in needed_libraries(site / "ctranslate2", "4.5.0")]
    assert [path.name for path in own[:2]] == ["cublas64_12.dll", "cudnn_graph64_9.dll"]
    for library in own[:2]:
        place_dll(toolkit / library.name, padding=512)
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PATH", f"{toolkit}{os.pathsep}{os.environ['PATH']}")
    assert out_of_reach([path.name for path in own], wheel_libraries()) == own[1:]
