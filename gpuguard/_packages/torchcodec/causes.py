"""The decoder behind torchaudio and datasets, and its FFmpeg."""

import re

from gpuguard._core.fixes import Note, Run, one_of
from gpuguard._diagnosis.catalogue.advice import install_for_torch
from gpuguard._diagnosis.catalogue.entries import Cause, ErrorPattern, Evidence, Weight
from gpuguard._diagnosis.commands import Advice, Shell

TITLE = "torchcodec"


def _torchcodec_clues(text: str) -> Evidence:
    is_unloadable = re.search(r"libtorchcodec|lib(?:av|sw)\w+\.|not installed correctly", text)
    return {"package": "torchcodec", **({"lacks": "FFmpeg"} if is_unloadable else {})}


def _install_torchcodec(evidence: Evidence, shell: Shell) -> Advice:
    conda = Run(("conda", "install", "-c", "conda-forge", "ffmpeg<8"))
    system = ("winget", "install", "--exact", "--id", "Gyan.FFmpeg.Shared", "--version", "7.1.1")
    ffmpeg: Advice = [
        Note("torchcodec needs the shared libraries of FFmpeg 4 to 7; the ffmpeg program alone is not enough:"),
        one_of([Run(system if shell.is_windows else ("apt-get", "install", "ffmpeg"))], [conda]),
    ]
    package = install_for_torch("torchcodec", evidence, shell)
    return [*ffmpeg, *package] if "lacks" in evidence else [*package, *ffmpeg]


CAUSES = (
    Cause(
        "torchcodec-missing",
        "torchcodec is absent, or lacks FFmpeg's libraries.",
        "From 2.9 torchaudio reads and writes files through torchcodec, as datasets does from 4.0, but neither "
        "installs it. Each is built for one torch, and loads FFmpeg's shared libraries from the system.",
        "`pip list` shows no torchcodec, or every FFmpeg version in the error fails on a missing libav file",
        tailored_fix=_install_torchcodec,
        clues=_torchcodec_clues,
        raised_as=("NameError",),
        symptoms=("{AudioDecoder|VideoDecoder}",),
    ),
)
_BUILT_FOR_ANOTHER_TORCH = ("undefined symbol", "Symbol not found", "[WinError 127]", "procedure entry point")

PATTERNS = (
    ErrorPattern(
        "torchcodec-missing",
        "TorchCodec is required for",
        "No module named 'torchcodec",
        "No package metadata was found for torchcodec",
        "{please install|Install} 'torchcodec",
        "requires the TorchCodec",
        "name 'AudioDecoder' is not defined",
    ),
    # torchcodec tries each FFmpeg in turn. A missing symbol shows that one was found, and that torch does not fit.
    ErrorPattern("extension-abi-mismatch", "Could not load libtorchcodec", near=_BUILT_FOR_ANOTHER_TORCH),
    ErrorPattern(
        "torchcodec-missing",
        "Could not load libtorchcodec",
        "lib{avutil|avcodec|avformat|avfilter|avdevice|swscale|swresample}.so.{N}: cannot open shared object file",
        near=("{libtorchcodec|torchcodec/}",),
        unless=_BUILT_FOR_ANOTHER_TORCH,
    ),
    ErrorPattern(
        "torchcodec-missing",
        "Could not {load this library:|find module} ... libtorchcodec_core",
        unless=_BUILT_FOR_ANOTHER_TORCH,
    ),
    ErrorPattern("torchcodec-missing", "libavutil.so.{N}: cannot open shared object file", weight=Weight.NOTICE),
    ErrorPattern("torchcodec-missing", "torchcodec is not installed correctly", weight=Weight.WARNING),
)
