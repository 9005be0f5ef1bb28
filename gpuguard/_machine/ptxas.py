"""The PTX assemblers on this computer, and what each says about itself."""

import functools
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpuguard._compat.toolkits import Release

from . import programs
from .packages import package_folder
from .toolkits import toolkit_folders

ANSWER_SECONDS = 20  # it needs 10 ms, unless a virus scanner reads it first

_COMMON_FLAGS = frozenset({"-lineinfo", "-v"})


@dataclass(frozen=True)
class Ptxas:
    path: Path
    cuda: Release
    newest_ptx: Release
    architectures: frozenset[int]


class PtxasError(Exception):
    """A ptxas is there, but does not work."""

    def __init__(self, message: str, *, starts: bool, hangs: bool = False) -> None:
        super().__init__(message)
        self.starts, self.hangs = starts, hangs


def inspect_ptxas(path: Path) -> Ptxas:
    answer = _inspect(path)
    if isinstance(answer, Ptxas):
        return answer
    question, finished = answer
    raise PtxasError(
        f"{path} {question}: {finished.output.strip()[-200:] or f'exit status {finished.status}'}",
        starts=question != "--version",
        hangs=finished.timed_out,
    )


@functools.cache
def _inspect(path: Path) -> Ptxas | tuple[str, programs.Finished]:
    version = programs.run([path, "--version"], ANSWER_SECONDS)
    if not (cuda := re.search(r"release (\d+\.\d+)", version.output)):
        return "--version", version
    # These two are most of what the pre-check adds to a first compile, so they run side by side.
    with programs.started([path, "--help"]) as finish:
        refusal, usage = _offer_impossible_version(path), finish(ANSWER_SECONDS)
    if not (architectures := frozenset(map(int, re.findall(r"'sm_(\d+)[af]?'", usage.output)))):
        return "--help", usage
    if not (limit := re.search(r"current version is '(\d+\.\d+)'", refusal.output)):
        return "on a one-line file", refusal
    return Ptxas(path, Release.parse(cuda[1]), Release.parse(limit[1]), architectures)


@functools.cache
def unknown_flag(path: Path, flags: tuple[str, ...]) -> str | None:
    """The first of these that a working ptxas does not take. Its --help leaves some out."""
    if _COMMON_FLAGS.issuperset(flags):
        return None
    refusal = re.search(r"Unknown option '(.+?)'", _offer_impossible_version(path, flags).output)
    return refusal and refusal[1]


def _offer_impossible_version(path: Path, flags: tuple[str, ...] = ()) -> programs.Finished:
    """In refusing it, ptxas names its limit."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "trial.ptx").write_text(".version 99.9\n")
        return programs.run([path, *flags, "trial.ptx", "-o", "trial.o"], ANSWER_SECONDS, cwd=folder)


def other_assemblers() -> Iterator[Ptxas]:
    """Every working ptxas in an installed package or a toolkit, Triton's own first."""
    for path in dict.fromkeys(path for path in _places() if path.is_absolute() and os.path.isfile(path)):
        try:
            yield inspect_ptxas(path)
        except PtxasError:
            continue


def _places() -> Iterator[Path]:
    ptxas = programs.executable("ptxas")
    if triton := package_folder("triton"):
        yield from sorted(triton.glob("backends/nvidia/bin/ptxas*"))
    if torch := package_folder("torch"):
        yield torch / "bin" / ptxas
    for entry in sys.path:
        # The script's folder and the working directory are on sys.path too, and hold no installed packages.
        if entry and any(Path(entry).glob("nvidia_cuda_nvcc*.dist-info")) and Path(entry) != Path.cwd():
            yield from sorted(Path(entry).glob(f"nvidia/*/bin/{ptxas}"))
    for toolkit in toolkit_folders():
        yield toolkit / "bin" / ptxas
    if on_path := programs.on_path("ptxas"):
        yield on_path
