"""The guards on flash-attn and SageAttention, in whole processes, and their part of the doctor."""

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
from tests.support.scenarios import scenario_tests

SAGE = "sageattention==1.0.6"
ABSENT = [
    "a_strict_job_is_refused_and_a_misspelling_stands",
    "padded_batches_and_generation",
    "packed_documents_stay_apart_and_the_soft_cap_holds",
    "a_model_whose_classes_are_built_on_the_package",
    "a_model_with_an_attention_class_for_each_implementation",
    "remote_code_keeps_packed_documents_apart",
    "remote_code_that_cannot_be_served_keeps_its_error",
    "a_model_with_attention_sinks_keeps_its_error",
    "the_paged_form_is_served_where_the_release_has_it",
    "look_ups_still_find_nothing",
]

test_installed = scenario_tests(
    "flash_installed",
    [
        "a_healthy_call_is_left_alone",
        "names_imported_before_the_guard_are_guarded",
        "an_old_card_fails_once",
        "only_the_call_that_does_not_fit_falls_back",
        "a_build_without_the_card_is_not_called",
        "modes_and_settings",
        "user_errors_raise_as_on_a_healthy_card",
        "a_bug_of_ours_leaves_the_call_to_the_library",
        "flash_3_is_imported_without_its_kernels",
        "sage_falls_back_as_a_whole_and_leaves_k_alone",
    ],
    gpu="rtx3060 t4",
    overlays=[kernels_from_torch, flash_attn_without_kernels, lambda: overlay(SAGE), unknown_triton],
    compiler=False,
)
test_provided = pytest.mark.stack("2.1", "2.8", "2.16")(
    scenario_tests(
        "flash_provided",
        [
            "the_packages_are_found_without_torch",
            "flash_3_is_for_programs_that_have_no_other_way",
            "xformers_does_not_take_it_for_the_real_one",
            "whole_graphs",
        ],
        env={"GPUGUARD_PROVIDE": "flash_attn,sageattention"},
    )
)
test_absent = scenario_tests("flash_absent", [*ABSENT, "diffusers_backends"])
test_absent_under_transformers_5 = pytest.mark.stack("2.6")(scenario_tests("flash_absent", ABSENT))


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
