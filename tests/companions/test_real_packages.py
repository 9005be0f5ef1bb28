"""Real releases that do not fit torch 2.8, under the real transformers and diffusers."""

import pytest

from gpuguard._machine.cuda_wheels import is_findable
from tests.support.machine import ROOT
from tests.support.overlays import overlay


def test_a_text_model_runs_beside_three_broken_packages(machine):
    overlays = [overlay(name) for name in ("torchvision==0.21.0", "torchaudio==2.6.0", "torchao==0.18.0")]
    outcome = machine(overlays=overlays).run("companions:text_model")
    fixes = {event["evidence"]["package"]: event["fix"] for event in outcome.events if event["action"] == "fell-back"}
    assert set(fixes) == {"torchvision", "torchaudio", "torchao"}
    assert all(any(pin in fix for fix in fixes.values()) for pin in ("vision==0.23.0", "audio==2.8.0", "ao==0.15.0"))


def test_strict_mode_raises_through_the_lazy_modules_of_transformers(machine):
    here = machine(overlays=[overlay("torchvision==0.21.0")], env={"GPUGUARD_MODE": "strict"})
    assert here.run("companions:refused").value == "extension-abi-mismatch"


def test_old_bitsandbytes_and_xformers_import_beside_a_new_triton(machine):
    overlays = [ROOT, overlay("bitsandbytes==0.44.1"), overlay("xformers==0.0.29.post3")]  # one has a `tests` too
    outcome = machine(gpu="rtx3060", overlays=overlays).run("companions:moved_triton_apis")
    assert outcome.actions == {("triton-version-mismatch", "repaired"), ("extension-abi-mismatch", "repaired")}
    assert "libbitsandbytes_cuda125.so" in outcome.output  # it has none for CUDA 12.8
    assert "bitsandbytes==0.48.2" in outcome.output
    assert "xformers==0.0.32.post2" in outcome.output


@pytest.mark.skipif(any(is_findable(f"libavcodec.so.{major}") for major in range(58, 62)), reason="FFmpeg is installed")
def test_torchaudio_names_the_torchcodec_or_the_ffmpeg_that_it_lacks(machine):
    outcome = machine().run(
        "companions:load_audio", str(overlay("torchaudio==2.9.0")), str(overlay("torchcodec==0.7.0"))
    )
    assert outcome.actions == {("torchcodec-missing", "raised")}
    assert "torchcodec==0.7.0" in outcome.value[0]
    assert "FFmpeg 4 to 7" in outcome.value[1]
