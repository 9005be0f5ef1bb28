"""Jobs that use a package whose compiled part is absent, or does not fit."""

import importlib
import importlib.util
import io
import os
import sys
import types
import wave
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import gpuguard


def audio(is_ffmpeg, site):
    """torchaudio 2.9 without its compiled part, which needs torch 2.9 and plays no role in reading a file."""
    Path("torchaudio").mkdir()
    Path("torchaudio/_torchcodec.py").write_bytes(Path(site, "torchaudio", "_torchcodec.py").read_bytes())
    Path("torchaudio/__init__.py").write_text(
        "from ._torchcodec import load_with_torchcodec as load, save_with_torchcodec as save"
    )
    importlib.invalidate_caches()
    import torchaudio

    whole = torch.randint(-32768, 32768, (2, 4000), dtype=torch.int16)
    with wave.open("given.wav", "wb") as clip:
        clip.setparams((2, 2, 16000, 0, "NONE", ""))
        clip.writeframes(whole.T.contiguous().numpy().tobytes())
    samples = whole / 32768
    for source in ("given.wav", Path("given.wav"), io.BytesIO(Path("given.wav").read_bytes())):
        assert_close(torchaudio.load(source), (samples, 16000), atol=0, rtol=0)
    assert torch.equal(torchaudio.load("given.wav", 10, 20, channels_first=False)[0], samples[:, 10:30].T)
    torchaudio.save("loud.wav", samples * 2 + 0.6 / 32768, 16000)
    with wave.open("loud.wav") as clip:
        written = torch.frombuffer(bytearray(clip.readframes(4000)), dtype=torch.int16).view(-1, 2).T
    assert torch.equal(written, (whole.int() * 2 + 1).clamp(-32768, 32767).short())
    torchaudio.save("fine.flac", samples / 256, 16000)
    assert torch.equal(torchaudio.load("fine.flac")[0], samples / 256)
    with pytest.raises(RuntimeError, match="Failed to create AudioDecoder") as raised:
        torchaudio.load("absent.wav")
    assert not isinstance(raised.value, gpuguard.GuardError)
    if is_ffmpeg:
        torchaudio.save("lossy.mp3", samples, 16000)
        assert torchaudio.load("lossy.mp3")[0].shape == samples.shape
    else:
        with pytest.raises(gpuguard.GuardError, match="PyAV"):
            torchaudio.save("lossy.mp3", samples, 16000)
        assert not Path("lossy.mp3").exists()
    assert importlib.util.find_spec("torchcodec") is None


def deformable_attention():
    assert not probe_for_ops()
    from mmcv.ops import MultiScaleDeformableAttention, nms

    torch.manual_seed(0)
    layer, tokens, points = (
        MultiScaleDeformableAttention(16, 2, 2, 3, dropout=0),
        torch.randn(26, 2, 16),
        torch.rand(2, 26, 2, 2),
    )
    results = []
    for device, dtype in (("cuda", torch.float32), ("cpu", torch.float64)):
        given = tokens.to(device, dtype).requires_grad_()
        levels = {"spatial_shapes": [[4, 5], [2, 3]], "level_start_index": [0, 20]}
        levels = {name: torch.tensor(value, device=device) for name, value in levels.items()}
        out = layer.to(device, dtype)(given, reference_points=points.to(device, dtype), **levels)
        results.append([each.cpu().float() for each in (out, *torch.autograd.grad(out.square().sum(), given))])
    assert_close(*results, atol=1e-4, rtol=1e-4)
    with pytest.raises(gpuguard.GuardError, match="no torch version of nms"):
        nms(torch.rand(3, 4).cuda(), torch.rand(3).cuda(), 0.5)


def probe_for_ops():
    try:
        import mmcv.ops  # noqa: F401
    except ImportError:
        return False
    return True


def sage_2_and_3():
    from sageattention import sageattn_qk_int8_pv_fp8_cuda
    from sageattention.core import sageattn_qk_int8_pv_fp16_cuda
    from sageattn3 import sageattn3_blackwell

    q, k, v = (torch.randn(1, 2, 24, 64, device="cuda").half() for _ in range(3))
    want = torch.nn.functional.scaled_dot_product_attention(
        *(each.cpu().double() for each in (q, k, v)), is_causal=True
    )
    for attend in (sageattn_qk_int8_pv_fp8_cuda, sageattn_qk_int8_pv_fp16_cuda, sageattn3_blackwell):
        assert_close(attend(q, k, v, is_causal=True).cpu().double(), want, atol=2e-3, rtol=0)


def flashinfer_under_vllm():
    """Both are as large as torch, and all that matters here is that they can be imported."""
    for name in ("vllm", "flashinfer"):
        Path("site", name).mkdir(parents=True, exist_ok=True)
        Path("site", name, "__init__.py").touch()
    sys.path.insert(0, str(Path("site").resolve()))
    importlib.import_module("vllm")
    return bool(importlib.util.find_spec("flashinfer")), os.environ.get("VLLM_USE_FLASHINFER_SAMPLER")


def build_files_of_flashinfer(site):
    """Its own module, without the rest of the package. Whether it would use a build file that names each toolkit."""
    for name, folder in (("flashinfer", "flashinfer"), ("flashinfer.jit", "flashinfer/jit")):
        sys.modules[name] = package = types.ModuleType(name)
        package.__path__ = [str(Path(site, folder))]
    sys.path.append(site)
    spec = importlib.import_module("flashinfer.jit.core").gen_jit_spec("sampling", [])
    spec.ninja_path.parent.mkdir(parents=True)
    Path("toolkit/bin").mkdir(parents=True)
    Path("toolkit/bin/nvcc").touch()
    answers = []
    for home in ("toolkit", "gone"):
        spec.ninja_path.write_text(f"name = sampling\ncuda_home = {Path(home).resolve()}\n")
        answers.append(spec.is_ninja_generated)
    return answers


def suppressed_boxes():
    from torchvision.ops import nms

    boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5], [9, 9, 10, 10]], device="cuda")
    return nms(boxes, torch.tensor([0.1, 0.9, 0.5], device="cuda"), 0.5).tolist()
