"""Jobs beside packages that do not fit torch."""

import importlib.util
import sys
from pathlib import Path

import pytest

import gpuguard


def text_model():
    import torch
    from diffusers import UNet2DModel  # noqa: F401
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    ids = torch.arange(8)[None]
    output = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2))(ids, labels=ids)
    torch.testing.assert_close(output.loss, torch.nn.functional.cross_entropy(output.logits[0, :-1], ids[0, 1:]))
    assert {"torchvision", "torchaudio", "torchao"} & {*sys.modules} == {"torchvision"}
    with pytest.raises(OSError, match=r"(?s)undefined symbol.*torchaudio==2\.8\.0"):
        import torchaudio  # noqa: F401


def refused():
    with pytest.raises(gpuguard.GuardError) as caught:
        from transformers import LlamaForCausalLM  # noqa: F401
    return caught.value.diagnosis.code


def moved_triton_apis():
    import torch
    import xformers.ops  # noqa: F401
    from bitsandbytes.triton.int8_matmul_rowwise_dequantize import _int8_matmul_rowwise_dequantize as tuner

    assert importlib.util.find_spec("triton.ops") is None
    tuner.nargs = {"A": torch.zeros(1, dtype=torch.int8, device="cuda"), "M": 4096, "N": 4096, "K": 4096}
    tiles = [config.kwargs for config in tuner.prune_configs({})]
    assert len(tiles) == 10
    assert all(tile["SPLIT_K"] == 1 for tile in tiles)
    assert tiles[0]["BLOCK_M"] * tiles[0]["BLOCK_N"] >= 64 * 64
    with pytest.raises(AttributeError, match="Cannot set attribute 'src'"):
        tuner.fn.fn.src = "the user's own assignment"


def load_audio(site, torchcodec):
    """torchaudio 2.9 without its compiled part, which needs torch 2.9 and plays no role in reading a file."""
    folder = Path(site, "torchaudio")
    Path("torchaudio").mkdir()
    Path("torchaudio/_torchcodec.py").write_bytes((folder / "_torchcodec.py").read_bytes())
    Path("torchaudio/__init__.py").write_text("from ._torchcodec import load_with_torchcodec as load")
    importlib.invalidate_caches()
    import torchaudio

    with pytest.raises(ImportError, match="TorchCodec is required") as absent:
        torchaudio.load("speech.wav")
    sys.path.append(torchcodec)
    with pytest.raises(RuntimeError, match="Could not load libtorchcodec") as broken:
        torchaudio.load("speech.wav")
    return [caught.value.__notes__[0] for caught in (absent, broken)]
