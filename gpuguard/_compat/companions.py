"""Which release and which wheel of a package go with a torch. Each companion's `builds` module has its own rules."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet

from gpuguard import _packages
from gpuguard._core.fixes import Install

from .builds import TorchRelease, is_beyond_table, release_near, release_of
from .install import InstallConstraints
from .toolkits import Release, load_table
from .wheels import Wheel

STACK = ("torch", *_packages.COMPANIONS, "triton", "triton-windows")
_PUBLISHED_TORCH = re.compile(r"\d+\.\d+\.\d+(?:\+(cpu|xpu|cu\d+|rocm[\d.]+))?")


@dataclass(frozen=True)
class Builds:
    """The planner's questions about a package, with the answers for one of which nothing is known."""

    name: str
    is_optional: bool = False  # a torch that runs never goes for its sake
    is_usual: bool = False  # most environments have it
    is_removed_if_unfit: bool = False
    adds_cards: bool = False  # a later release cures a lack of code for the card
    usual_cuda: int | None = None  # where any CUDA of one major release serves: that of a build which does not say
    takes_new_triton_from: Release | None = None  # no release for an earlier torch takes a Triton from 3.3 on

    @property
    def table(self) -> Any:
        return load_table("builds", Path(_packages.__path__[0], self.name))

    def release_for(self, torch: str, allowed: SpecifierSet | None = None) -> str | None:
        """The one to install beside a torch such as "2.8.0+cu128". None: the tables have none."""
        return None

    def wanted_torch(self, version: str, torch: Release) -> str | None:
        """In words, where this release does not take that torch although its metadata does."""
        return None

    def wheel(self, release: TorchRelease, variant: str, platform: str) -> Wheel | None:
        version = self.release_for(f"{release.torch}+{variant}")
        return Wheel(self.name, version) if version else None

    def instead_of(self, wheel: Wheel, torch: str) -> tuple[Wheel, ...]:
        """For a CUDA wheel that only PyTorch's index has: a plain one that serves, and any that must come with it."""
        return (Wheel(self.name, wheel.version),) if is_beyond_table(torch) and wheel.is_tagged else ()

    def within_pins(self, wheel: Wheel, torch: str, now: InstallConstraints) -> Wheel | None:
        return wheel

    def has_code_for(self, cuda: Release, now: InstallConstraints) -> bool:
        """Of the installed files."""
        built_for = now.companion_cudas.get(self.name, (now.torch_cuda,) if now.torch_cuda else ())
        if self.usual_cuda:
            return cuda.major == (built_for[0].major if built_for else self.usual_cuda)
        return cuda in built_for

    def needs(self, version: str) -> str | None:
        """The companion that must come with it."""
        return None

    def loss(self, before: str, after: str, now: InstallConstraints) -> str | None:
        return None

    def left_by_hand(self, now: InstallConstraints) -> str | None:
        return None

    def repaired_faults(self, version: str, arch: int) -> Iterable[str]:
        return ()


class BuiltWithTorch(Builds):
    """The table of torch's releases has a column for it."""

    def release_for(self, torch: str, allowed: SpecifierSet | None = None) -> str | None:
        row = release_of(torch) if _PUBLISHED_TORCH.fullmatch(torch) else None
        return row.companions[self.name] if row else None

    def wheel(self, release: TorchRelease, variant: str, platform: str) -> Wheel | None:
        version = release.companions.get(self.name, release.torch)
        if platform not in ("linux", "windows") and variant == "cpu":  # those CPU builds have no local version
            return Wheel(self.name, version)
        return Wheel(self.name, version, variant, is_tagged=True, is_plain=variant == release.plain_variant(platform))


class ForARange(Builds):
    """It publishes no requirement on torch, so its own table has the torches that each release takes."""

    def release_for(self, torch: str, allowed: SpecifierSet | None = None) -> str | None:
        rows = (row for row in reversed(self.table["releases"]) if _takes(row, Release.parse(torch)))
        return next((row["newest"] for row in rows if allowed is None or row["newest"] in allowed), None)

    def wanted_torch(self, version: str, torch: Release) -> str | None:
        rows = [row for row in self.table["releases"] if Release.parse(row["first"]) <= series_of(version)]
        if not (rows and re.match(r"\d+\.\d+", version)) or _takes(rows[-1], torch):
            return None
        return str(rows[-1]["first_torch"]) + ("" if "last_torch" in rows[-1] else " or later")


class _Triton(Builds):
    def wheel(self, release: TorchRelease, variant: str, platform: str) -> Wheel | None:
        is_for_windows = self.name == "triton-windows"
        version = release.triton_windows if is_for_windows else release.triton
        fits = platform.startswith("windows" if is_for_windows else "linux") and not is_beyond_table(release.torch)
        return Wheel(self.name, version) if version and fits else None


def _takes(row: dict[str, str], torch: Release) -> bool:
    last = Release.parse(row["last_torch"]) if "last_torch" in row else torch
    return Release.parse(row["first_torch"]) <= torch <= last


def series_of(installed: str) -> Release:
    """A package built from source may have any version, such as "0"; it then counts as older than all."""
    return Release.parse(installed) if re.match(r"\d+\.\d+", installed) else Release(0, 0)


def builds_of(name: str) -> Builds:
    if name not in _packages.COMPANIONS:
        return BuiltWithTorch(name) if name == "torch" else _Triton(name) if name in STACK else Builds(name)
    builds: Builds = _packages.profile_of(name).part("builds").BUILDS
    return builds


def release_misfit(name: str, version: str, torch: str, torch_pin: SpecifierSet | None = None) -> str | None:
    """Why this release does not go with that torch. A pin that only another patch release breaks is no reason."""
    series = Release.parse(torch)
    for clause in torch_pin or ():
        if clause.operator in ("==", "~=", ">=") and re.match(r"\d+\.\d+", clause.version):
            wanted = Release.parse(clause.version)
            if clause.operator == "==" and wanted != series:
                return f"{name} {version} was built for torch {clause.version}, not {torch}."
            if series < wanted:
                return f"{name} {version} needs torch {wanted} or later, not {torch}."
    needed = builds_of(name).wanted_torch(version, series)
    return needed and f"{name} {version} needs torch {needed}, not {torch}."


def wheel_for(name: str, torch: str, platform: str) -> Wheel | None:
    """The wheel that fits a torch such as "2.8.0+cu128". None: the table has none, or the torch is no release."""
    public, _, variant = torch.partition("+")
    if not (release := release_near(public)) or not re.fullmatch(r"(cu\d+|cpu|rocm[\d.]+|xpu)?", variant):
        return None
    return builds_of(name).wheel(release, variant or release.plain_variant(platform), platform)


def wheel_choices(name: str, torch: str, platform: str) -> Iterator[tuple[Wheel, ...]]:
    """The ways to have this companion beside that torch, the best first: its wheel, and any that must come with it."""
    builds, wheel = builds_of(name), wheel_for(name, torch, platform)
    if wheel is None:
        if not isinstance(builds, BuiltWithTorch) and (version := builds.release_for(torch)):
            yield (Wheel(name, version),)  # beside a nightly or a vendor's torch
        return
    yield (wheel,)
    if not wheel.is_plain and platform == "linux" and wheel.variant.startswith("cu"):
        yield from filter(None, [builds.instead_of(wheel, torch)])


def companion_install(name: str, torch: str, platform: str = "linux") -> Install | None:
    """The step that brings this one package in line with that torch, and leaves torch alone."""
    wheel = wheel_for(name, torch, platform)
    return wheel.install_alone() if wheel else None
