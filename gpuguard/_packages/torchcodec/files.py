"""torchcodec has a library for each release of FFmpeg that it can use."""

import os
import re
from dataclasses import replace
from pathlib import Path

from gpuguard._machine.companions import Package, has_ffmpeg


def read(package: Package, folder: Path) -> Package:
    names = " ".join(os.listdir(folder))
    releases = sorted({int(number) for number in re.findall(r"libtorchcodec(?:_core|_decoder)?(\d+)\.", names)})
    return package if has_ffmpeg(releases) else replace(package, missing_ffmpeg=tuple(releases))
