"""What the doctor and the guards share about an attention package: its compiled modules, and what a build must fit."""

import importlib.machinery
import platform
import sys
from collections.abc import Sequence
from pathlib import Path

from gpuguard._compat.attention_builds import Stack
from gpuguard._compat.toolkits import Release
from gpuguard._machine.constraints import BUILT_FOR
from gpuguard._machine.native_code import TorchLibraries

from .machine_info import MachineInfo


def stack_of(machine: MachineInfo) -> Stack:
    library, version = platform.libc_ver() if sys.platform == "linux" else ("", "")
    archs = sorted({gpu.arch for gpu in machine.usable_gpus}) or machine.archs
    torch, now, glibc = machine.build, machine.constraints, Release.parse(version) if library == "glibc" else None
    return Stack(torch.version, torch.cuda, now.python, now.platform, tuple(archs), glibc)


def compiled_module(site: Path, name: str) -> Path | None:
    """The file that this Python would load for a dotted name, in this folder of packages."""
    *packages, last = name.split(".")
    files = (site.joinpath(*packages, last + suffix) for suffix in importlib.machinery.EXTENSION_SUFFIXES)
    return next(filter(Path.exists, files), None)


def why_it_does_not_load(files: Sequence[Path], version: str, machine: MachineInfo) -> str:
    """Empty if it should load. On Linux the symbols tell; on Windows only the wheel's version can."""
    if machine.torch is None or machine.torch_folder is None:
        return ""
    if sys.platform == "linux":
        return TorchLibraries(machine.torch_folder).why_unloadable(files, machine.torch, needs_all=True)
    if found := BUILT_FOR.search(version):
        built_for, torch = Release(int(found[1]), int(found[2])), Release.parse(machine.torch.version)
        if torch < built_for or (torch > built_for and not found[3]):
            return f"it was built for torch {built_for}, not {torch}"
    return ""
