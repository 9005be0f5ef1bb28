"""The whole stack around one torch: which companions change with it, what is lost, and which faults are left."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from .builds import Build, is_beyond_table, release_near, releases
from .companions import fitting_release, release_misfit
from .install import Extension, Plan, Request
from .stack_rules import Gravity, Mismatch, torch_mismatches, triton_mismatches, xformers_mismatches
from .toolkits import Release, load_table
from .wheels import STACK, XFORMERS_PLAIN_CUDA, Wheel, wheel_choices

IsAvailable = Callable[[Wheel], bool]
_FIRST_AUDIO_BY_TORCHCODEC = Release(2, 9)  # from this release on, torchaudio reads and writes files through it


def torch_wheel(build: Build, request: Request) -> Wheel:
    is_plain = build.variant == build.release.plain_variant(request.now.platform)
    if is_beyond_table(str(build)) and request.now.torch_cuda:  # the plain wheel may be the very one that fails
        is_plain = False
    return Wheel("torch", build.release.torch, build.variant, is_tagged=True, is_plain=is_plain)


def plan_around(build: Build | None, request: Request, is_available: IsAvailable) -> Plan:
    """`build` is None for the installed torch."""
    return _Stack(build, request, is_available).plan()


class _Stack:
    def __init__(self, build: Build | None, request: Request, is_available: IsAvailable) -> None:
        self.build, self.request, self.now, self.is_available = build, request, request.now, is_available
        self.torch, self.cuda = (str(build), build.cuda) if build else (self.now.torch or "0.0", self.now.torch_cuda)
        self.wheels = [torch_wheel(build, request)] if build else []
        self.versions = {**self.now.companions, "torch": self.torch}
        self.mismatches: list[Mismatch] = []
        self.losses: dict[str, list[str]] = {}

    def plan(self) -> Plan:
        if self.build and self.now.platform != "windows":
            self.versions["triton"] = self.build.release.triton
        for name in STACK[1:]:
            if self._must_change(name):
                self._replace(name)
        self._check_audio()
        self._check_extensions()
        self._check_pins()
        self.mismatches += self._kernel_mismatches()
        losses = {name: " ".join(texts) for name, texts in self.losses.items()}
        return Plan(self.build, tuple(self.wheels), tuple(dict.fromkeys(self.mismatches)), losses, tuple(self._notes()))

    def _changes(self, name: str) -> bool:
        return any(wheel.name == name for wheel in self.wheels)

    def _must_change(self, name: str) -> bool:
        is_faulty = name in self.request.faulty
        if name == "triton" and self.build:  # torch brings it
            return False
        if name not in self.now.companions:
            is_touched = self._changes("torchaudio") or "torchaudio" in self.request.faulty
            return is_faulty or (name == "torchcodec" and is_touched and _uses_torchcodec(self.versions["torchaudio"]))
        if self.build is None or name in self.request.outdated:
            return is_faulty
        # A fault beside a torch that the release fits lies in its own files, which another torch would not cure.
        return (is_faulty and self._fits_today(name)) or not self._fits(name, self.torch, self.cuda)

    def _fits_today(self, name: str) -> bool:
        return self._fits(name, self.now.torch or "0.0", self.now.torch_cuda)

    def _works_today(self, name: str) -> bool:
        """Beside a torch that is absent, a companion is taken to work, so that it is not given up lightly."""
        is_misfit = self.now.torch is not None and not self._fits(name, self.now.torch, None)
        return not is_misfit and name not in self.request.faulty - self.request.outdated

    def _replace(self, name: str) -> None:
        installed = self.now.companions.get(name)
        for listed, *others in wheel_choices(name, self.torch, self.now.platform):
            wheel = self._within_pins(listed)
            if wheel is None or (name in self.request.outdated and not self.build and not self._is_an_advance(wheel)):
                continue
            if all(map(self.is_available, (wheel, *others))):
                self.wheels += [
                    replace(wheel, is_reinstall=wheel.version == (installed or "").partition("+")[0]),
                    *others,
                ]
                self.versions[name] = wheel.version
                return
        if installed and self.build and self._works_today(name):
            self._lose(name, f"No {name} is found for torch {self.torch}, so {name} may not load.")
        elif name != "xformers" or name not in self.request.outdated or not self._xformers_mismatches(installed):
            self.mismatches.append(Mismatch(name, f"No {name} is found that works beside torch {self.torch}."))

    def _is_an_advance(self, wheel: Wheel) -> bool:
        try:
            is_later = Version(wheel.version) > Version(self.now.companions.get(wheel.name, "0"))
        except InvalidVersion:
            is_later = True
        return is_later and not (wheel.name == "xformers" and self._xformers_mismatches(wheel.version))

    def _within_pins(self, wheel: Wheel) -> Wheel | None:
        """Several releases of torchao fit each torch, and so do the post-releases of an xformers."""
        allowed = SpecifierSet(",".join(str(pin.versions) for pin in self.now.pins if pin.package == wheel.name))
        if wheel.name == "torchao":
            version = fitting_release("torchao", self.torch, allowed)
            is_other = version and version != self.now.companions.get("torchao", "").partition("+")[0]
            return replace(wheel, version=version) if version and is_other else None
        owners = {pin.owner for pin in self.now.pins if pin.package == "torch" and pin.allows(self.torch)}
        for pin in self.now.pins if wheel.name == "xformers" else ():
            pinned = str(pin.versions).removeprefix("==")
            if pin.owner in owners and pinned.partition(".post")[0] == wheel.version.partition(".post")[0]:
                return replace(wheel, version=pinned)
        return wheel

    def _fits(self, name: str, torch: str, cuda: Release | None) -> bool:
        """Whether the installed files of this companion work beside that torch."""
        installed, release = self.now.companions[name], release_near(torch)
        if name == "triton-windows":
            return release is not None and str(_series(installed)) == release.triton_windows
        pins = [pin for pin in self.now.pins if (pin.owner, pin.package) == (name, "torch")]
        if release_misfit(name, installed, torch) or not all(pin.allows(torch) for pin in pins):
            return False
        is_listed = installed.partition("+")[0] == getattr(release, name, installed.partition("+")[0])
        return (bool(pins) or is_listed) and (cuda is None or self._has_code_for(name, cuda))

    def _has_code_for(self, name: str, cuda: Release) -> bool:
        built_for = self.now.companion_cudas.get(name, (self.now.torch_cuda,) if self.now.torch_cuda else ())
        if name in ("xformers", "torchcodec"):
            return cuda.major == (built_for[0].major if built_for else XFORMERS_PLAIN_CUDA)
        if name == "bitsandbytes" and name not in self.now.companion_cudas:  # it has each CUDA release of its time
            series = _series(self.now.companions[name])
            rows = (row for row in load_table("companions")[name] if Release.parse(row["release"]) < series)
            return cuda in built_for or any(cuda <= Release.parse(row["last_cuda"]) for row in rows)
        return name == "torchao" or cuda in built_for

    def _lose(self, name: str, text: str) -> None:
        self.losses.setdefault(name, []).append(text)

    def _check_audio(self) -> None:
        before, after = self.now.companions.get("torchaudio"), self.versions.get("torchaudio")
        if before and after and not _uses_torchcodec(before) and _uses_torchcodec(after):
            text = (
                f"torchaudio {after} lacks `info`, `list_audio_backends`, `io` and `sox_effects`, which {before} has."
            )
            if not self.now.has_ffmpeg:
                text += " Its `load` and `save` need FFmpeg, which is not installed."
            if self._works_today("torchaudio"):
                self._lose("torchaudio", text)
        if not self.now.has_ffmpeg and (self._changes("torchcodec") or "torchcodec" in self.request.faulty):
            text = "torchcodec needs the shared libraries of FFmpeg, and none is installed."
            self.mismatches.append(Mismatch("torchcodec", text, Gravity.BY_HAND))

    def _check_extensions(self) -> None:
        for name, extension in self.now.extensions.items():
            if self._suits(extension):
                continue
            if not extension.why_unloadable:
                self._lose(
                    name, f"{name} is compiled for another torch, and may not load until it is built for {self.torch}."
                )
            elif extension.built_for and (self.build or name in self.request.faulty):
                self.mismatches.append(Mismatch(name, f"{name} is compiled for torch {extension.built_for}."))

    def _suits(self, extension: Extension) -> bool:
        if self.build is None:
            return not extension.why_unloadable
        linked = extension.cuda or (self.now.torch_cuda and not extension.why_unloadable and self.now.torch_cuda.major)
        if linked and linked != self.build.cuda.major:
            return False
        series = Release.parse(self.torch)
        if not extension.why_unloadable and series == Release.parse(self.now.torch or self.torch):
            return True
        return extension.pin.allows(self.torch) if extension.pin else series == extension.built_for

    def _check_pins(self) -> None:
        """A pin that is broken already says nothing about what works."""
        present = {**self.now.companions, "torch": self.now.torch}
        for pin in self.now.pins:
            before, after = present.get(pin.package), self.versions.get(pin.package)
            extension = self.now.extensions.get(pin.owner)
            works = pin.owner not in STACK and not (extension and extension.why_unloadable)
            if works and after and not pin.allows(after) and (not before or pin.allows(before)):
                self._lose(
                    pin.owner, f"{pin.owner} requires {pin.package}{pin.versions}, and may not work with {after}."
                )

    def _xformers_mismatches(self, version: str | None) -> list[Mismatch]:
        return [each for arch in self.now.archs if version for each in xformers_mismatches(version, arch)]

    def _kernel_mismatches(self) -> Iterator[Mismatch]:
        now = self.now
        if self.build or "xformers" in self.request.faulty:
            yield from self._xformers_mismatches(self.versions.get("xformers"))
        if self.build is None:
            if "torch" in self.request.faulty:
                yield Mismatch("torch", f"Some kernels of torch {self.torch} fail on the card.", Gravity.TORCH)
            return
        triton = self.versions.get("triton-windows" if now.platform == "windows" else "triton")
        for arch in now.archs:
            yield from torch_mismatches(self.build, arch)
            if triton and not is_beyond_table(self.torch) and _series(triton) >= Release.parse(releases()[0].triton):
                yield from triton_mismatches(triton, arch, now.driver, now.platform)

    def _notes(self) -> Iterator[str]:
        installed, newest = self.now.torch, releases()[-1].torch
        if self.build and installed and Release.parse(self.torch) < Release.parse(installed):
            yield f"torch goes back from {installed} to {self.torch}."
        if self.wheels and installed and is_beyond_table(installed):
            yield f"What fits torch {Release.parse(installed)} is a guess: the table ends at {newest}."


def _uses_torchcodec(torchaudio: str) -> bool:
    return _series(torchaudio) >= _FIRST_AUDIO_BY_TORCHCODEC


def _series(installed: str) -> Release:
    """A package built from source may have any version, such as "0"; it then counts as older than all."""
    return Release.parse(installed) if re.match(r"\d+\.\d+", installed) else Release(0, 0)
