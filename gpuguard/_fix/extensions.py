"""Wheels that no planner knows: an extension's, from an index that the user names or from its source, and nvcc's."""

import contextlib
import functools
import hashlib
import re
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from gpuguard._compat.toolkits import Release
from gpuguard._core.record import Diagnosis
from gpuguard._diagnosis.checks.findings import Finding
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._machine.inventory import canonical, installed_distributions
from gpuguard._machine.sources import source_of
from gpuguard._machine.toolkits import FROM_CONDA_FORGE
from gpuguard._packages import COMPANIONS

from . import building
from .installers import Unreachable, any_pip
from .output import FixError
from .sources import Download, Source, pages_of

_OF_A_BUILD = (
    *("extension-abi-mismatch", "extension-lacks-gpu-arch", "extension-built-without-cuda"),
    "attention-kernel-wrong-arch",
)
# Indexes write 2.2.0+cu.12.8.torch.2.10, 2.1.2+pt28cu128 or 2.8.3+cu12torch2.8cxx11abiTRUE.
_FOR_TORCH, _FOR_CUDA = re.compile(r"(?:torch|pt)\.?(2)\.?(\d+)"), re.compile(r"cu\.?(1\d)\.?(\d?)")


@dataclass(frozen=True)
class Wishes:
    index: str | None = None
    builds: Sequence[str] = ()


def downloads(wishes: Wishes, findings: Sequence[Finding], machine: MachineInfo, scratch: Path) -> Iterator[Download]:
    """A wheel that must first be made will lie in `scratch`."""
    if machine.torch is None or machine.torch.cuda is None or not machine.has_usable_gpu:
        if wishes.index or wishes.builds:
            raise FixError("An extension needs a torch that runs on the card. Run `gpuguard fix` alone first.")
        return
    built = list(dict.fromkeys(map(canonical, wishes.builds)))
    for name in built:
        if name not in installed_distributions():
            raise FixError(f"{name} is not installed, so there is no source that it came from.")
        source, why_not = source_of(installed_distributions()[name])
        if why_not:
            raise FixError(f"{name} cannot be rebuilt: {why_not}.")
        make = functools.partial(building.build_wheel, name, source, machine)
        yield _made(name, installed_distributions()[name].version, f"a build of {source}", scratch, make)
    if wishes.index:
        faulty = dict.fromkeys(filter(None, map(_package_at_fault, findings)))
        yield from (_prebuilt(name, wishes.index, machine) for name in faulty if name not in (*built, *COMPANIONS))
    if cuda := next(filter(None, (each.diagnosis.evidence.get("conda-forge") for each in findings)), None):
        make = functools.partial(building.pack_nvcc, Release.parse(cuda))
        yield _made(FROM_CONDA_FORGE, cuda, "conda-forge's packages", scratch, make)


def is_cured_by(diagnosis: Diagnosis, names: Sequence[str]) -> bool:
    evidence = diagnosis.evidence
    return canonical(evidence.get("package", "")) in names or ("conda-forge" in evidence and FROM_CONDA_FORGE in names)


def _package_at_fault(finding: Finding) -> str | None:
    name = canonical(finding.diagnosis.evidence.get("package") or next(iter(finding.outcomes), ""))
    return name if finding.diagnosis.code in _OF_A_BUILD and name in installed_distributions() else None


def _made(name: str, version: str, origin: str, scratch: Path, make: building.Maker) -> Download:
    """Its variant is new each time, so that no side stack shares it."""
    folder = scratch / name
    source = Source(uuid.uuid4().hex, origin, str(folder))
    return Download(name, name, source, known_version=version, make=functools.partial(make, folder))


def _prebuilt(name: str, index: str, machine: MachineInfo) -> Download:
    """The installed release if the index has it for this torch, and otherwise the newest."""
    torch, installed = machine.build, installed_distributions()[name].version.partition("+")[0]
    variant = hashlib.sha256(f"{index} {torch.version}".encode()).hexdigest()[:16]
    for source in pages_of(name, index.rstrip("/"), variant, may_be_flat=True):
        try:
            listed = any_pip().versions(name, source.links)
        except Unreachable as error:
            raise FixError(f"The extension index did not answer: {error}") from error
        ranks = {version: rank for version in listed if (rank := _fit(version, torch.version, torch.cuda))}
        if best := max(ranks, key=lambda v: (ranks[v], v.partition("+")[0] == installed, Version(v)), default=None):
            return Download(name, f"{name}==={best}", source)
    raise FixError(f"The extension index has no wheel of {name} for torch {torch.version} and this Python.")


def _fit(version: str, torch: str, cuda: Release | None) -> int:
    """0: it is for another stack. A version that names none is taken last, and left to the check."""
    with contextlib.suppress(InvalidVersion):
        tag = Version(version).local or ""
        for_torch, for_cuda = _FOR_TORCH.search(tag), _FOR_CUDA.search(tag)
        is_other_torch = for_torch and Release(*map(int, for_torch.groups())) != Release.parse(torch)
        if cuda and not (is_other_torch or "cpu" in tag or (for_cuda and int(for_cuda[1]) != cuda.major)):
            return 1 + 2 * bool(for_torch) + bool(for_cuda and for_cuda[2] == str(cuda.minor))
    return 0
