"""Which wheel of a companion package goes with a build of torch, and which index has it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from packaging.version import InvalidVersion, Version

from gpuguard._core.fixes import Install

from .builds import INDEX, TorchRelease, is_beyond_table, release_near
from .companions import fitting_release
from .toolkits import Release, load_table

XFORMERS_PLAIN_CUDA = 12  # what the xformers of a plain install links against, in every release of the table


@dataclass(frozen=True)
class Wheel:
    name: str
    version: str  # without a local part; for triton-windows a minor release, any of whose wheels serves
    variant: str = ""  # the folder of PyTorch's index that has it, such as "cu128"
    is_tagged: bool = False  # there its version ends in +variant
    is_plain: bool = True  # the default index's wheel of this version serves
    is_reinstall: bool = False  # this version is installed, as another build or damaged

    def __str__(self) -> str:
        return f"{self.name} {self.version}{f'+{self.variant}' if self.is_tagged else ''}"

    @property
    def requirement(self) -> str:
        if self.name == "triton-windows":
            return triton_windows_requirement(self.version)
        # Without the local version, pip takes an installed 2.8.0+cpu for 2.8.0 and does nothing.
        return str(self).replace(" ", "==")

    @property
    def index(self) -> str | None:
        """The index that a printed command names."""
        return f"{INDEX}/{self.variant}" if self.is_tagged or not self.is_plain else None

    def install_alone(self) -> Install:
        """Companions pin torch, and without --no-deps would fetch another: on Windows, a CPU build."""
        if self.name.startswith("triton"):  # it asks for no torch
            return Install((self.requirement,), reinstall=self.is_reinstall)
        # The builds of xformers share one version, so pip would take the installed one for the wanted one.
        is_forced = self.is_reinstall or self.name == "xformers"
        return Install((self.requirement,), self.index, no_deps=True, reinstall=is_forced)


def triton_windows_requirement(series: str) -> str:
    major, minor = Release.parse(series)
    return f"triton-windows>={major}.{minor},<{major}.{minor + 1}"


def wheel_for(name: str, torch: str, platform: str) -> Wheel | None:
    """The wheel that fits a torch such as "2.8.0+cu128". None: the table has none, or the torch is no release."""
    public, _, variant = torch.partition("+")
    release = release_near(public)
    if name not in _RULES or not release or (name.startswith("triton") and is_beyond_table(public)):
        return None
    if not re.fullmatch(r"(cu\d+|cpu|rocm[\d.]+|xpu)?", variant):
        return None
    return _RULES[name](release, variant or release.plain_variant(platform), platform)


def wheel_choices(name: str, torch: str, platform: str) -> Iterator[tuple[Wheel, ...]]:
    """The ways to have this companion beside that torch, the best first: its wheel, and any that must come with it."""
    wheel = wheel_for(name, torch, platform)
    if wheel is None:
        if name in ("torchao", "torchcodec", "bitsandbytes") and (version := fitting_release(name, torch)):
            yield (Wheel(name, version),)  # beside a nightly or a vendor's torch
        return
    yield (wheel,)
    if wheel.is_plain or platform != "linux" or not wheel.variant.startswith("cu"):
        return
    runtime = _xformers_row(wheel.version).get("plain_runtime") if name == "xformers" else None
    if runtime and not wheel.variant.startswith(("cu11", f"cu{XFORMERS_PLAIN_CUDA}")):
        yield Wheel(name, wheel.version), Wheel(f"nvidia-cuda-runtime-cu{XFORMERS_PLAIN_CUDA}", runtime)
    elif is_beyond_table(torch) and wheel.is_tagged:
        yield (Wheel(name, wheel.version),)


def companion_install(name: str, torch: str, platform: str = "linux") -> Install | None:
    """The step that brings this one package in line with that torch, and leaves torch alone."""
    wheel = wheel_for(name, torch, platform)
    return wheel.install_alone() if wheel else None


def xformers_operators(version: str) -> list[str]:
    """The families of its own kernels that this release picks on any card."""
    return list(_xformers_row(version).get("operators", ()))


def _xformers_row(version: str) -> Any:
    try:
        rows = reversed(load_table("builds")["xformers"])
        return next((row for row in rows if Version(row["since"]) <= Version(version)), {})
    except InvalidVersion:
        return {}


def _built_with_torch(name: str, version: str, release: TorchRelease, variant: str, platform: str) -> Wheel:
    is_plain = variant == release.plain_variant(platform)
    if platform not in ("linux", "windows") and variant == "cpu":  # those CPU builds have no local version
        return Wheel(name, version)
    return Wheel(name, version, variant, is_tagged=True, is_plain=is_plain)


def _torch(release: TorchRelease, variant: str, platform: str) -> Wheel:
    return _built_with_torch("torch", release.torch, release, variant, platform)


def _torchvision(release: TorchRelease, variant: str, platform: str) -> Wheel:
    return _built_with_torch("torchvision", release.torchvision, release, variant, platform)


def _torchaudio(release: TorchRelease, variant: str, platform: str) -> Wheel:
    if version := load_table("builds")["variants_without_torchaudio"].get(variant):
        return Wheel("torchaudio", version)
    return _built_with_torch("torchaudio", release.torchaudio, release, variant, platform)


def _torchcodec(release: TorchRelease, variant: str, platform: str) -> Wheel | None:
    version, facts = fitting_release("torchcodec", release.torch), load_table("builds")["torchcodec"]
    if not version or (platform != "linux" and Release.parse(version) < Release.parse(facts["first_beyond_linux"])):
        return None
    links_cuda = platform.startswith("linux") and Release.parse(version) >= Release.parse(facts["first_plain_cuda"])
    if links_cuda and not variant.startswith(f"cu{facts['plain_cuda']}"):
        # Every release has this build, which decodes on the CPU beside any torch.
        return Wheel("torchcodec", version, "cpu", is_tagged=True, is_plain=False)
    return Wheel("torchcodec", version)


def _any_build(name: str, release: TorchRelease, variant: str, platform: str) -> Wheel | None:
    version = fitting_release(name, f"{release.torch}+{variant}")
    return Wheel(name, version) if version else None


def _xformers(release: TorchRelease, variant: str, platform: str) -> Wheel | None:
    places = _xformers_row(release.xformers).get(platform, [])
    if "plain" in places and variant.startswith(f"cu{XFORMERS_PLAIN_CUDA}"):
        return Wheel("xformers", release.xformers, variant if variant in places else "")
    folder = "cu130" if variant.startswith("cu13") else variant  # it needs only the same major version
    return Wheel("xformers", release.xformers, folder, is_plain=False) if folder in places else None


def _triton(release: TorchRelease, variant: str, platform: str) -> Wheel | None:
    return Wheel("triton", release.triton) if platform.startswith("linux") else None


def _triton_windows(release: TorchRelease, variant: str, platform: str) -> Wheel | None:
    return Wheel("triton-windows", release.triton_windows) if release.triton_windows and platform == "windows" else None


_RULES: dict[str, Callable[[TorchRelease, str, str], Wheel | None]] = {
    "torch": _torch,
    "torchvision": _torchvision,
    "torchaudio": _torchaudio,
    "torchcodec": _torchcodec,
    "torchao": partial(_any_build, "torchao"),
    "bitsandbytes": partial(_any_build, "bitsandbytes"),
    "xformers": _xformers,
    "triton": _triton,
    "triton-windows": _triton_windows,
}
STACK = tuple(_RULES)
