"""The real flash-attn without its compiled module, which takes a CUDA toolkit and hours to build."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import overlays

_RELEASE = "flash-attn==2.8.3"


def flash_attn_without_kernels():
    """What its own FLASH_ATTENTION_SKIP_CUDA_BUILD installs."""
    target = overlays.location(_RELEASE)
    if not target.exists():
        tools = overlays.overlay("wheel==0.45.1", "setuptools==80.9.0", "psutil==7.0.0", "ninja==1.13.0")
        draft = Path(tempfile.mkdtemp(dir=overlays.HOME))
        switches = {"FLASH_ATTENTION_SKIP_CUDA_BUILD": "TRUE", "FLASH_ATTENTION_FORCE_BUILD": "TRUE"}
        install = ["install", "--quiet", "--no-deps", "--no-build-isolation", "--python", sys.executable]
        command = [sys.executable, "-m", "uv", "pip", *install, "--target", draft, _RELEASE]
        subprocess.run(command, check=True, env={**os.environ, **switches, "PYTHONPATH": str(tools)})
        try:
            draft.rename(target)
        except OSError:  # another test process was quicker
            shutil.rmtree(draft)
    return target


_TORCHS_KERNELS = '''
"""flash-attn's compiled module, on the copy of its kernels and checks that torch ships."""

import torch

aten, calls = torch.ops.aten, []


def fwd(q, k, v, out, slopes, dropout, scale, causal, left, right, softcap, return_softmax, generator):
    calls.append(q.device)
    if softcap:
        raise RuntimeError("This flash attention build does not support softcap.")
    lengths = (None, None, q.shape[1], k.shape[1])
    with torch.cuda.device(q.device):
        results = aten._flash_attention_forward(q, k, v, *lengths, dropout, causal, False, scale=scale)
    out, lse, state, _, weights = results
    return out, lse, weights, state


def varlen_fwd(q, *_):
    return fwd(q[None], q[None], q[None], None, None, 0.0, 1.0, False, -1, -1, 0.0, False, None)


def fwd_kvcache(q, *_):
    return varlen_fwd(q[0])
'''


def kernels_from_torch():
    (folder := overlays.location("flash-attn-kernels")).mkdir(parents=True, exist_ok=True)
    (folder / "flash_attn_2_cuda.py").write_text(_TORCHS_KERNELS)
    return folder
