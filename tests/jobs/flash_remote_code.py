"""Models as a hub's remote code writes them: the attention is in a second file, which looks for flash-attn itself."""

import importlib
import itertools
import sys
from pathlib import Path

import torch

MODEL = """
import transformers
from .attention import Attention

try:
    from flash_attn.losses.cross_entropy import CrossEntropyLoss
except ImportError:
    from torch.nn import CrossEntropyLoss

class Model(transformers.PreTrainedModel):
    _supports_flash_attn = _supports_sdpa = True

    def forward(self, x, starts):
        return Attention()(x, starts)
"""
ATTENTION = """
import torch
from transformers.utils import is_flash_attn_2_available
{opening}
class Attention(torch.nn.Module):
    def forward(self, x, starts):
        if has_flash():
            return varlen(x, x, x, starts, starts, 5, 5, causal=True)
        x = x.transpose(0, 1)  # this way mixes the documents
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True).transpose(0, 1)
"""
IMPORT = "from flash_attn import flash_attn_varlen_func as varlen"
SERVED = [
    f"if is_flash_attn_2_available():\n    {IMPORT}\nhas_flash = lambda: is_flash_attn_2_available()",
    f"try:\n    {IMPORT}\nexcept ImportError:\n    varlen = None\nhas_flash = lambda: varlen is not None",
    f"found = is_flash_attn_2_available()\nif found:\n    {IMPORT}\n    print('found')\nhas_flash = lambda: found",
    "try:\n    import flash_attn\n    varlen, found = flash_attn.flash_attn_varlen_func, True\nexcept Exception:\n"
    "    found = False\nWAYS = {'flash': found}\nhas_flash = lambda: WAYS['flash']",
    "from .probing import varlen\nhas_flash = lambda: varlen is not None",
    "from . import probing\nvarlen = probing.varlen\nhas_flash = lambda: varlen is not None",
]
REFUSED = {
    f"try:\n    {IMPORT}\n    from flash_attn.ops.rms_norm import rms_norm\nexcept ImportError:\n    varlen = None": (
        "also needs flash_attn.ops.rms_norm.rms_norm"
    ),
    f"if is_flash_attn_2_available():\n    {IMPORT}\n    import flash_attn.modules": "needs more than attention",
    f"def has_flash():\n    try:\n        {IMPORT}\n    except ImportError:\n        return False": "inside a function",
    "table = torch.zeros(1 + is_flash_attn_2_available())": "has already acted",
    "ways = []\nif is_flash_attn_2_available():\n    ways.append('flash')": "has already acted",
}

_numbers = itertools.count()


def load(opening):
    package = Path(f"remote_{next(_numbers)}").absolute()
    package.mkdir()
    files = {"__init__": "", "modeling": MODEL, "attention": ATTENTION.format(opening=opening), "probing": SERVED[1]}
    for name, text in files.items():
        (package / f"{name}.py").write_text(text)
    sys.path.append(str(package.parent))
    importlib.invalidate_caches()
    return importlib.import_module(f"{package.name}.modeling").Model


def attend(document):
    x = document.double().transpose(0, 1)
    future = torch.ones(len(document), len(document), dtype=torch.bool).triu(1)
    return ((x @ x.mT / x.shape[-1] ** 0.5).masked_fill(future, -torch.inf).softmax(-1) @ x).transpose(0, 1).float()
