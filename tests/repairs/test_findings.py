"""Faults of a Windows machine that only matter where Triton compiles, or not with the compiler in use."""

from dataclasses import replace
from pathlib import PureWindowsPath

import pytest

from gpuguard._compat.toolkits import Release
from gpuguard._doctor.predictions import find_faults
from gpuguard._machine.host import Compiler
from gpuguard._machine.libraries import Libraries
from gpuguard._machine.triton_package import TritonPackage
from tests.device.machines import CPU_TORCH, linux, windows


def test_without_a_card_tritons_paths_and_toolkit_do_not_matter():
    toolkit = Libraries(cuda_path=PureWindowsPath("C:/cuda"), cuda_path_release=Release(11, 8))
    assert find_faults(windows(torch=CPU_TORCH, system={"has_long_paths": False}, libraries=toolkit)) == []


@pytest.mark.parametrize(
    ("compiler", "lacks", "severity"),
    [("tcc.exe", ("libs",), "warning"), ("cl.exe", ("libs",), "error"), ("tcc.exe", ("include", "libs"), "error")],
)
def test_tinycc_needs_pythons_headers_but_not_its_libs(compiler, lacks, severity):
    (finding,) = find_faults(windows(89, host={"c": Compiler(PureWindowsPath(compiler)), "python_lacks": lacks}))
    assert (finding.diagnosis.code, finding.diagnosis.severity) == ("python-headers-missing", severity)
    assert bool(finding.outcomes) == (severity == "error")


@pytest.mark.parametrize(("triton", "outcome"), [("2.1.0", "falls back"), ("3.9.0", "repaired"), ("3.10.0", "unknown")])
def test_without_a_compiler_only_a_known_launcher_is_promised(triton, outcome):
    healthy = linux(86, triton=TritonPackage(triton, {"triton": triton}))
    findings = find_faults(healthy.but(host=replace(healthy.host, c=Compiler(None))))
    assert [each.outcome_for("triton") for each in findings if each.diagnosis.code == "no-compiler"] == [outcome]
