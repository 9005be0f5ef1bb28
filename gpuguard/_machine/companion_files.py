"""What the files of torch's companions say, and their metadata does not."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from gpuguard._compat.companions import cuda_of
from gpuguard._compat.toolkits import Release

from .cuda_wheels import is_findable
from .inventory import read_text

PARTICULAR_ABOUT_TORCHAO = ("peft", "diffusers")
AVCODEC_AHEAD_OF_FFMPEG = 54  # FFmpeg 4 has libavcodec 58, and each major release since has raised both by one
_NAMES_ITS_BUILD = {"torchvision": "version.py", "torchaudio": "version.py", "xformers": "cpp_lib.json"}


def cuda_releases(name: str, folder: Path) -> tuple[Release, ...] | None:
    """Those that it has code for: none in a CPU build. None: its files do not say."""
    if name == "bitsandbytes" and os.path.isdir(folder):
        builds = re.findall(r"libbitsandbytes_cuda(\d+)(\d)\.(?:so|dll)", " ".join(os.listdir(folder)))
        is_chosen_by_user = bool(os.environ.get("BNB_CUDA_VERSION"))
        return None if is_chosen_by_user else tuple(sorted(Release(int(a), int(b)) for a, b in builds))
    text = read_text(folder / _NAMES_ITS_BUILD[name]) if name in _NAMES_ITS_BUILD else ""
    return (cuda,) if (cuda := cuda_of(text)) else () if "+cpu" in text else None


def has_ffmpeg(releases: Iterable[int] = range(4, 9)) -> bool:
    pattern = "avcodec-{}.dll" if sys.platform == "win32" else "libavcodec.so.{}"
    names = (pattern.format(release + AVCODEC_AHEAD_OF_FFMPEG) for release in releases)
    return sys.platform == "darwin" or any(map(is_findable, names))


def torchao_allowed(name: str, folder: Path) -> str:
    """For a library that fails beside any other torchao, such as ">=0.16.0"."""
    if name == "peft":  # up to 0.19 it raises, for every model, where later releases only warn
        source = read_text(folder / "import_utils.py")
        minimum = re.search(r'TORCHAO_MINIMUM_VERSION = .*"(\d[\d.]*)"', source)
        return f">={minimum[1]}" if minimum and re.search(r"< TORCHAO_MINIMUM_VERSION:\s+raise ", source) else ""
    # Some diffusers import a module that torchao 0.16 removed, and report that through a logger not yet defined.
    before_logger = read_text(folder / "quantizers" / "torchao" / "torchao_quantizer.py").partition("\nlogger = ")[0]
    return "<0.16" if "uint4_layout" in before_logger and "\n    _update_torch_safe_globals()" in before_logger else ""
