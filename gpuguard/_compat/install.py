"""What the planner is asked, and what it answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion

from gpuguard._core.fixes import Install

from .builds import Build
from .stack_rules import Mismatch
from .toolkits import Release
from .wheels import Wheel


class Pin(NamedTuple):
    """What an installed package asks of a package of the stack."""

    owner: str
    package: str
    versions: SpecifierSet

    def allows(self, version: str) -> bool:
        try:
            return self.versions.contains(version, prereleases=True)
        except InvalidVersion:
            return False


class Extension(NamedTuple):
    """A package outside the stack that links torch's libraries."""

    built_for: Release | None = None  # the torch that its version or its pin names
    cuda: int | None = None  # the major release of the runtime that it links
    pin: Pin | None = None  # in an application: the one torch that it goes with
    why_unloadable: str = ""
    libraries: tuple[Path, ...] = ()


@dataclass(frozen=True)
class InstallConstraints:
    """What a build must fit, and what is installed now."""

    archs: tuple[int, ...]
    driver: Release | None  # the newest CUDA that it supports; None: unknown, or about to be updated
    platform: str
    python: Release
    torch: str | None = None
    torch_cuda: Release | None = None
    companions: Mapping[str, str] = field(default_factory=dict, hash=False)  # the rest of the stack -> version
    pins: tuple[Pin, ...] = ()
    extensions: Mapping[str, Extension] = field(default_factory=dict, hash=False)
    # The CUDA releases that a companion's files are for; none in a CPU build. One that is not listed follows torch.
    companion_cudas: Mapping[str, tuple[Release, ...]] = field(default_factory=dict, hash=False)
    has_ffmpeg: bool = True

    @property
    def applications(self) -> set[str]:
        return {name for name, extension in self.extensions.items() if extension.pin}

    def allowed(self, name: str) -> SpecifierSet:
        return SpecifierSet(",".join(str(pin.versions) for pin in self.pins if pin.package == name))


@dataclass(frozen=True)
class Request:
    now: InstallConstraints
    needs_torch: bool = False  # the present one is absent or damaged, or cannot use the cards
    faulty: frozenset[str] = frozenset()  # the packages to cure; "torch" stands for some kernels of one that runs
    outdated: frozenset[str] = frozenset()  # those of them that only a later release cures


@dataclass(frozen=True)
class Plan:
    build: Build | None  # None: torch stays
    wheels: tuple[Wheel, ...]  # torch's first, where it changes; that then brings its own Triton on Linux
    mismatches: tuple[Mismatch, ...] = ()  # the faults that are left afterwards
    losses: Mapping[str, str] = field(default_factory=dict, hash=False)  # package that works today -> how it breaks
    notes: tuple[str, ...] = ()

    @property
    def installs(self) -> list[Install]:
        """As printed: from PyTorch's index, and in one command for all that is built together with torch."""
        together = [wheel for wheel in self.wheels if self.build and wheel.is_tagged and wheel.variant != "cpu"]
        first = [Install(tuple(wheel.requirement for wheel in together), together[0].index)] if together else []
        return [*first, *(wheel.install_alone() for wheel in self.wheels if wheel not in together)]

    @property
    def remaining(self) -> dict[str, str]:
        texts: dict[str, list[str]] = {}
        for mismatch in self.mismatches:
            texts.setdefault(mismatch.package, []).append(mismatch.text)
        return {name: " ".join(each) for name, each in texts.items()}

    @property
    def warnings(self) -> list[str]:
        return [*self.losses.values(), *(f"This remains: {text}" for text in self.remaining.values()), *self.notes]
