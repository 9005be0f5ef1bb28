"""The guards on flash-attn and SageAttention, in whole processes, and their part of the doctor."""

import ast
import sys
from pathlib import Path

import pytest

from gpuguard._compat.architectures import parse_targets
from gpuguard._compat.attention_builds import Stack
from gpuguard._compat.toolkits import Release
from gpuguard._core import policy
from gpuguard._core.fixes import package_changes
from gpuguard._doctor.predictions import find_faults, predict_outcomes
from gpuguard._machine.fatbins import read_targets
from gpuguard._machine.packages import package_folder
from gpuguard._machine.triton_package import TritonPackage
from gpuguard._packages.flash_attn import doctor as flash_doctor
from gpuguard._packages.flash_attn.doctor import FlashPackage
from gpuguard._packages.flash_attn.rules import flash_attn_wheel, why_flash_unsupported
from gpuguard._packages.sageattention import doctor as sage_doctor
from gpuguard._packages.sageattention.doctor import SagePackage
from gpuguard._packages.sageattention.rules import why_sage_unsupported
from tests.attention.packages import flash_attn_without_kernels, kernels_from_torch
from tests.device.machines import linux, windows
from tests.support.machine import ROOT
from tests.support.overlays import overlay, unknown_triton

SAGE = "sageattention==1.0.6"
TRANSFORMERS_5 = (
    *("transformers==5.27.1", "huggingface-hub==2.8.0", "tokenizers==0.23.3", "safetensors==0.8.0"),
    *("httpx2==2.18.4", "httpcore2==2.18.4", "anyio==4.16.0", "h11==0.16.0", "truststore==0.10.5"),
)


def run_scenarios(machine, module, but=None):
    """Each public function of that job which takes no arguments and returns nothing, in one process."""
    functions = ast.parse((ROOT / "tests" / "jobs" / f"{module}.py").read_text()).body
    names = [
        each.name
        for each in functions
        if isinstance(each, ast.FunctionDef) and not each.args.args and not isinstance(each.body[-1], ast.Return)
        if each.name != but
    ]
    failures = machine.run("scenarios:run", module, names).value
    if any(failures.values()):
        pytest.fail("\n".join(filter(None, failures.values())), pytrace=False)


def test_installed(machine, tmp_path):
    overlays = [kernels_from_torch(tmp_path), flash_attn_without_kernels(), overlay(SAGE), unknown_triton()]
    run_scenarios(machine(gpu="rtx3060 t4", overlays=overlays, compiler=False), "flash_installed")


@pytest.mark.stack("2.1", "2.8", "2.16")
def test_provided(machine):
    run_scenarios(machine(env={"GPUGUARD_PROVIDE": "flash_attn,sageattention"}), "flash_provided")


def test_absent(machine):
    run_scenarios(machine(), "flash_absent")


@pytest.mark.thorough
def test_absent_under_transformers_5(machine):
    run_scenarios(machine(overlays=[overlay(*TRANSFORMERS_5)]), "flash_absent", but="diffusers_backends")


def test_the_example_runs_on_packages_that_cannot_be_imported(machine):
    """flash-attn has no compiled module, and neither it nor Sage finds Triton."""
    script = f"import runpy, sys; sys.modules['triton'] = None; runpy.run_path({str(ROOT / 'examples' / 'flash.py')!r})"
    outcome = machine(overlays=[flash_attn_without_kernels(), overlay(SAGE)]).python("-c", script)
    assert outcome.actions == {("extension-abi-mismatch", "fell-back"), ("triton-missing", "fell-back")}
    assert outcome.output.count("agrees") == 3


def test_an_import_that_dies_names_the_setting(machine):
    outcome = machine().python("-c", "import gpuguard, flash_attn", check=False)
    assert "ModuleNotFoundError: No module named 'flash_attn'" in outcome.output
    assert "GPUGUARD_PROVIDE" in outcome.output
    assert outcome.actions == {("attention-package-missing", "raised")}


@pytest.mark.skipif(sys.platform != "linux", reason="reads torch's library for Linux")
def test_the_architectures_are_read_from_a_library():
    assert set(parse_targets("sm_70 sm_80 sm_90 sm_120")) <= set(
        read_targets(package_folder("torch") / "lib" / "libtorch_cuda.so")
    )
    assert read_targets(Path(__file__)) == read_targets(Path("absent")) == ()


@pytest.mark.parametrize(
    ("built", "gpu", "is_flash_3", "reason"),
    [
        ("8.0 9.0", 89, False, ""),
        ("8.0 9.0", 120, False, "not built for sm_120"),
        ("8.0 9.0+PTX", 120, False, ""),
        ("8.0 9.0", 75, False, "needs sm_80"),
        ("7.5", 75, False, ""),  # a port to Turing
        ("8.0+PTX 9.0a", 120, True, "end the process"),
        ("9.0a", 86, True, "not built for sm_86"),
        ("8.0 9.0a", 86, True, ""),
    ],
)
def test_which_builds_fit(built, gpu, is_flash_3, reason):
    found = why_flash_unsupported(parse_targets(built), gpu, None, is_flash_3=is_flash_3)
    assert reason in found
    assert bool(found) == bool(reason)


def test_sages_cuda_kernels_fit_their_own_cards():
    names = ("fp16_triton", "fp16_cuda", "fp8_cuda", "fp8_cuda_sm90")
    fits = [[gpu for gpu in (75, 86, 89, 90, 120) if not why_sage_unsupported(name, gpu)] for name in names]
    assert fits == [[75, 86, 89, 90, 120], [86, 89, 90, 120], [89, 90, 120], [90]]


@pytest.mark.parametrize(
    ("torch", "cuda", "python", "more", "wheel"),
    [
        ("2.8.0+cu128", "12.8", "3.11", {}, "2.8.3+cu12torch2.8cxx11abiTRUE-cp311-cp311"),
        ("2.6.0+cu124", "12.4", "3.12", {}, "2.7.4.post1+cu12torch2.6cxx11abiFALSE-cp312"),
        ("2.6.0+cu126", "12.6", "3.12", {}, "2.7.4.post1+cu12torch2.6cxx11abiTRUE-cp312"),
        ("2.8.0+cu128", "12.8", "3.11", {"glibc": Release(2, 31)}, None),
        ("2.8.0+cu128", "12.8", "3.11", {"platform": "windows"}, None),
        ("2.8.0+cu128", "12.8", "3.11", {"archs": (75,)}, None),
        ("2.16.0+cu130", "13.0", "3.12", {}, None),
    ],
)
def test_the_wheel_that_fits(torch, cuda, python, more, wheel):
    found = flash_attn_wheel(Stack(torch, Release.parse(cuda), Release.parse(python), "linux", (86,))._replace(**more))
    assert wheel in found if wheel else found is None


@pytest.mark.parametrize(
    ("described", "feature", "package", "code", "advice"),
    [
        (linux(86), "flash_attn", [FlashPackage("2.8.3", targets=parse_targets("8.0"))], None, ""),
        (linux(75), "flash_attn", [FlashPackage("2.8.3")], "attention-kernel-wrong-arch", "published for sm_75"),
        (
            linux(86),
            "flash_attn",
            [FlashPackage("2.7", False, "a symbol")],
            "extension-abi-mismatch",
            "torch2.8cxx11abi",
        ),
        (
            windows(86),
            "flash_attn",
            [FlashPackage("2.7", False, "a DLL")],
            "extension-abi-mismatch",
            "No flash-attn wheel",
        ),
        (
            linux(120),
            "flash_attn",
            [FlashPackage("3.0", True)],
            "attention-kernel-wrong-arch",
            "uninstall -y flash-attn-3",
        ),
        (linux(86), "sageattention", SagePackage("1.0.6"), None, ""),
        (
            linux(120),
            "sageattention",
            SagePackage("2.2", True, "", parse_targets("8.9")),
            "attention-kernel-wrong-arch",
            "No wheel",
        ),
        (
            linux(86, triton=TritonPackage(torch_asks_for="==3.4.0")),
            "sageattention",
            SagePackage("1.0.6"),
            "triton-missing",
            "triton",
        ),
    ],
)
def test_the_doctors_rows(described, feature, package, code, advice):
    described.packages[feature] = package
    findings = find_faults(described)
    row = predict_outcomes(described, findings, policy.Settings())[feature]
    assert (row.outcome, row.code) == ("falls back" if code else "works", code)
    for fix in (finding.diagnosis.fix for finding in findings if finding.diagnosis.code == code):
        assert advice in fix
        assert code == "triton-missing" or not package_changes(fix)


def test_the_doctor_reads_the_installed_packages(monkeypatch):
    for folder in (flash_attn_without_kernels(), overlay(SAGE)):
        monkeypatch.syspath_prepend(folder)
    assert flash_doctor.read_packages(linux(86)) == (
        FlashPackage("2.8.3", False, "it has no compiled module for this Python"),
    )
    assert sage_doctor.read_package(linux(86)) == SagePackage("1.0.6")
