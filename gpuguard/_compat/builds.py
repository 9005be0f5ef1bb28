"""The builds of torch that were published, and what keeps a build from running on a card."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from .architectures import Target, covers
from .toolkits import Release, driver_runs_cubins, load_table

INDEX = "https://download.pytorch.org/whl"
_RECENT = 8  # a variant that none of so many releases had is not expected back

MismatchCode = Literal["cpu-only-torch", "driver-too-old", "torch-lacks-gpu-arch"]


def mismatch_codes(
    cuda: Release | None, targets: Sequence[Target], arch: int, driver: Release | None
) -> list[MismatchCode]:
    """Why a build for this CUDA cannot be relied on with this card and driver, in the order that torch meets them.

    Unknown targets, or an unknown driver, count as fitting. PTX does not count: torch's libraries may lack it.
    """
    if cuda is None:
        return ["cpu-only-torch"]
    found: list[MismatchCode] = []
    if driver is not None and not driver_runs_cubins(driver, cuda):
        found.append("driver-too-old")
    if targets and not covers((target for target in targets if not target.is_ptx), arch, cuda):
        found.append("torch-lacks-gpu-arch")
    return found


@dataclass(frozen=True)
class TorchRelease:
    """A release of torch, and the releases of its companions that go with it."""

    torch: str
    default: str  # the variant that a plain install gets on Linux
    python: tuple[Release, ...]  # the oldest and the newest
    triton: str
    triton_windows: str | None  # a minor release
    companions: Mapping[str, str] = field(hash=False)  # the releases of those that are built with it

    def supports(self, python: Release) -> bool:
        return self.python[0] <= python <= self.python[-1]

    def plain_variant(self, platform: str) -> str:
        """The build that the default index has for this platform."""
        first = load_table("builds")["first_plain_cuda"].get(platform)
        return self.default if first and Release.parse(self.torch) >= Release.parse(first) else "cpu"


@dataclass(frozen=True)
class Build:
    release: TorchRelease
    variant: str  # "cu126"
    targets: tuple[Target, ...]

    def __str__(self) -> str:
        return f"{self.release.torch}+{self.variant}"

    @property
    def cuda(self) -> Release:
        return Release(*divmod(int(self.variant.removeprefix("cu")), 10))


def table_date() -> str:
    return str(load_table("builds")["date"])


@functools.cache
def releases() -> tuple[TorchRelease, ...]:
    """Oldest first."""
    return tuple(_release(**row) for row in load_table("builds")["releases"])


def _release(
    torch: str, default: str, python: list[str], triton: str, triton_windows: str, **rest: str
) -> TorchRelease:
    return TorchRelease(torch, default, tuple(map(Release.parse, python)), triton, triton_windows, rest)


def release_of(version: str) -> TorchRelease | None:
    """The row of a version such as 2.8.0+cpu; for a patch that the table lacks, the last of its series."""
    series = [release for release in releases() if Release.parse(release.torch) == Release.parse(version)]
    return next((r for r in series if r.torch == version.partition("+")[0]), series[-1] if series else None)


def is_beyond_table(version: str) -> bool:
    return Release.parse(version) > Release.parse(releases()[-1].torch)


def release_near(version: str) -> TorchRelease | None:
    """Also for a release that the table lacks, which is taken to be like the last before it. None: no release."""
    public = version.partition("+")[0]
    row = releases()[-1] if is_beyond_table(version) else release_of(version)
    if row is None or not re.fullmatch(r"\d+\.\d+\.\d+", public):
        return None
    return replace(
        row, torch=public, python=(row.python[0], Release(3, 99)) if is_beyond_table(version) else row.python
    )


def unlisted_builds(version: str | None, platform: str) -> list[Build]:
    """The builds that a release may have, if the table lacks it: its series', or beyond that each variant's last."""
    release = release_near(version) if version else None
    if release is None or release in releases():
        return []
    series, is_beyond = Release.parse(release.torch), is_beyond_table(release.torch)
    like = (each for each in published(platform) if is_beyond or Release.parse(each.release.torch) == series)
    recent = {each.variant: each for each in like if not is_beyond or each.release in releases()[-_RECENT:]}
    return [replace(build, release=release) for build in recent.values()]


@functools.cache
def published(platform: str) -> tuple[Build, ...]:
    """The CUDA builds for "linux", "windows" or "linux-aarch64"."""
    return tuple(
        Build(release, variant["name"], tuple(Target(int(arch)) for arch in variant["cubins"][platform].split()))
        for release in releases()
        for variant in load_table("builds")["variants"]
        if platform in variant["cubins"]
        and Release.parse(variant["first"]) <= Release.parse(release.torch) <= Release.parse(variant["last"])
    )
