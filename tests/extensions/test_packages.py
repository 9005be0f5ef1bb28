"""Real releases whose compiled part is absent, or does not fit the stack or the card."""

import functools
import json
from dataclasses import replace

import pytest

from tests.support.machine import ROOT
from tests.support.overlays import altered, overlay
from tests.support.scenarios import scenario_tests

ABI, LACKS = "extension-abi-mismatch", "extension-lacks-gpu-arch"
BITSANDBYTES = functools.partial(overlay, "bitsandbytes==0.48.2")


def predicted(here):
    """The doctor's codes, and its outcome for the companions."""
    output = here.python("-m", "gpuguard", "doctor", "--json", check=False).output
    report = json.loads(output[output.index("{") :])
    return {each["code"] for each in report["diagnoses"]}, report["features"]["companions"]["outcome"]


def test_torchvision_for_another_torch_has_its_operators(machine):
    here = machine(gpu="rtx3060", overlays=[overlay("torchvision==0.23.0")], protect_memory=True)
    assert here.run("extension_vision:save_reference").is_silent
    here.overlays = [overlay("torchvision==0.21.0")]
    assert here.run("extension_vision:compare").actions == {(ABI, "fell-back")}
    assert predicted(here) == ({ABI}, "falls back")


test_bitsandbytes_in_torch = scenario_tests(
    "extension_quantised",
    [
        *("four_bit_formats", "eight_bit_blocks", "four_bit_layers", "eight_bit_layers", "optimizers"),
        *("paged_optimizers", "what_is_not_served_is_refused_before_any_write"),
    ],
    gpu="rtx3060",
    overlays=[BITSANDBYTES],
    env={"GPUGUARD_FORCE": "bitsandbytes"},
)


@pytest.mark.thorough
def test_bitsandbytes_takes_a_sibling_library_or_else_torch(machine, tmp_path):
    def without(*releases):
        removed = dict.fromkeys(
            path.relative_to(BITSANDBYTES()) for each in releases for path in BITSANDBYTES().rglob(f"*cuda{each}.so")
        )
        return machine(gpu="rtx3060", overlays=[altered(BITSANDBYTES(), tmp_path / releases[0].strip("?"), removed)])

    repaired = (here := without("128")).run("extension_quantised:one_layer")
    assert (repaired.actions, predicted(here)) == ({(ABI, "repaired")}, ({ABI}, "repaired"))
    assert "libbitsandbytes_cuda126.so" in repaired.output
    assert any("kDequantizeBlockwise" in (each["kernel"] or "") and not each["status"] for each in repaired.launches)
    here = without("12?")
    assert (here.run("extension_quantised:one_layer").actions, predicted(here)) == (
        {(ABI, "fell-back")},
        ({ABI}, "falls back"),
    )
    assert replace(here, overlays=[BITSANDBYTES()]).run("extension_quantised:one_layer").is_silent


@pytest.mark.thorough
def test_on_a_card_that_torch_lacks_bitsandbytes_has_torchs_fault(machine):
    outcome = machine(gpu="p40", overlays=[BITSANDBYTES()]).run("extension_quantised:one_layer")
    assert outcome.actions == {("torch-lacks-gpu-arch", "repaired"), ("torch-lacks-gpu-arch", "fell-back")}
    assert ("RUNNING ON THE CPU" in outcome.output, outcome.output.count("fix: ")) == (True, 1)


@pytest.mark.stack("2.16")
def test_on_a_card_that_torch_lacks_torchvision_has_torchs_fault(machine):
    here = machine(gpu="p40", overlays=[overlay("torchvision==0.29.2", "pillow")])
    outcome = here.run("extension_packages:suppressed_boxes")
    assert (outcome.value, outcome.actions) == ([1, 2], {("torch-lacks-gpu-arch", "fell-back")})


@pytest.mark.parametrize(
    "codec", [("soundfile==0.13.1", "cffi", "pycparser"), pytest.param(("av==16.0.1",), marks=pytest.mark.thorough)]
)
def test_torchaudio_reads_and_writes_without_torchcodec(machine, codec):
    here = machine(overlays=[overlay(*codec)])
    outcome = here.run("extension_packages:audio", len(codec) == 1, str(overlay("torchaudio==2.9.0")))
    assert ("torchcodec-missing", "fell-back") in outcome.actions


@pytest.mark.thorough
def test_mmcv_without_its_compiled_part_has_deformable_attention(machine):
    mmcv = overlay(
        "mmcv-lite==2.2.0", "mmengine==0.10.7", "addict", "yapf", "termcolor", "opencv-python-headless", "platformdirs"
    )
    outcome = machine(gpu="rtx3060", overlays=[ROOT, mmcv]).run("extension_packages:deformable_attention")
    assert {code for code, _ in outcome.actions} == {"extension-built-without-cuda"}


@pytest.mark.thorough
def test_sage_1_gains_the_later_names(machine):
    here = machine(gpu="rtx3060", overlays=[overlay("sageattention==1.0.6")], env={"GPUGUARD_PROVIDE": "sageattention"})
    assert here.run("extension_packages:sage_2_and_3").actions == {("attention-package-missing", "fell-back")}


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("asked", "found"), [({}, [False, "0"]), ({"VLLM_ATTENTION_BACKEND": "FLASHINFER"}, [True, None])]
)
def test_vllm_does_without_a_flashinfer_that_cannot_build_unless_it_is_asked_for(machine, asked, found):
    here = machine(gpu="rtx3060", env={"CUDA_HOME": "/nonexistent", **asked})
    here.env["FLASHINFER_WORKSPACE_BASE"] = here.scratch
    outcome = here.run("extension_packages:flashinfer_under_vllm")
    assert (outcome.value, outcome.actions) == (found, set() if asked else {("nvcc-missing", "fell-back")})


@pytest.mark.thorough
def test_flashinfer_writes_a_build_file_anew_whose_toolkit_is_gone(machine):
    site = overlay("flashinfer-python==0.5.3", "apache-tvm-ffi==0.1.2")
    here = machine(gpu="rtx3060")
    here.env["FLASHINFER_WORKSPACE_BASE"] = here.scratch
    assert here.run("extension_packages:build_files_of_flashinfer", str(site)).value == [True, False]


@pytest.mark.thorough
def test_a_session_that_asked_for_the_card_is_not_on_the_cpu_in_silence(machine):
    """The simulator has no cuBLAS, so the provider finds its libraries and then fails."""
    outcome = machine(gpu="rtx3060", overlays=[overlay("onnxruntime-gpu==1.23.2")]).run("extension_onnx:session")
    assert outcome.value is True
    assert outcome.actions == {("cuda-library-conflict", "fell-back"), ("cuda-library-conflict", "raised")}


@pytest.mark.thorough
def test_the_doctor_names_the_onnx_runtime_for_torchs_cuda(machine):
    here = machine(gpu="rtx3060", overlays=[overlay("onnxruntime-gpu==1.18.1")])
    assert predicted(here) == ({"cuda-library-conflict"}, "falls back")
    assert "onnxruntime-gpu>=1.19,<1.27" in here.python("-m", "gpuguard", "doctor", "--json", check=False).output
