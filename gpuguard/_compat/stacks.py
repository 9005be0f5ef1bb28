"""The whole stack around one torch: which companions change with it, what is lost, and which faults are left."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from packaging.version import InvalidVersion, Version

from .builds import Build, is_beyond_table, release_near, releases
from .companions import STACK, builds_of, release_misfit, series_of, wheel_choices
from .install import Extension, Plan, Request
from .stack_rules import Gravity, Mismatch, torch_mismatches, triton_mismatches
from .toolkits import Release
from .wheels import Wheel

IsAvailable = Callable[[Wheel], bool]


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
        self._check_companions()
        self._check_extensions()
        self._check_pins()
        self.mismatches += self._kernel_mismatches()
        losses = {name: " ".join(texts) for name, texts in self.losses.items()}
        return Plan(self.build, tuple(self.wheels), tuple(dict.fromkeys(self.mismatches)), losses, tuple(self._notes()))

    def _is_touched(self, name: str) -> bool:
        return name in self.request.faulty or any(wheel.name == name for wheel in self.wheels)

    def _must_change(self, name: str) -> bool:
        is_faulty = name in self.request.faulty
        if name == "triton" and self.build:  # torch brings it
            return False
        if name not in self.now.companions:
            touched = (user for user in self.versions if self._is_touched(user))
            return is_faulty or any(builds_of(user).needs(self.versions[user]) == name for user in touched)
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
            wheel = builds_of(name).within_pins(listed, self.torch, self.now)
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
        elif name not in self.request.outdated or not self._repaired_faults(name, installed):
            self.mismatches.append(Mismatch(name, f"No {name} is found that works beside torch {self.torch}."))

    def _is_an_advance(self, wheel: Wheel) -> bool:
        try:
            is_later = Version(wheel.version) > Version(self.now.companions.get(wheel.name, "0"))
        except InvalidVersion:
            is_later = True
        return is_later and not self._repaired_faults(wheel.name, wheel.version)

    def _fits(self, name: str, torch: str, cuda: Release | None) -> bool:
        """Whether the installed files of this companion work beside that torch."""
        installed, release = self.now.companions[name], release_near(torch)
        if name == "triton-windows":
            return release is not None and str(series_of(installed)) == release.triton_windows
        pins = [pin for pin in self.now.pins if (pin.owner, pin.package) == (name, "torch")]
        if release_misfit(name, installed, torch) or not all(pin.allows(torch) for pin in pins):
            return False
        public = installed.partition("+")[0]
        is_listed = release is None or public == release.companions.get(name, public)
        return (bool(pins) or is_listed) and (cuda is None or builds_of(name).has_code_for(cuda, self.now))

    def _lose(self, name: str, text: str) -> None:
        self.losses.setdefault(name, []).append(text)

    def _check_companions(self) -> None:
        for name in STACK[1:]:
            builds, before = builds_of(name), self.now.companions.get(name)
            if before and (loss := builds.loss(before, self.versions[name], self.now)) and self._works_today(name):
                self._lose(name, loss)
            if self._is_touched(name) and (text := builds.left_by_hand(self.now)):
                self.mismatches.append(Mismatch(name, text, Gravity.BY_HAND))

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

    def _repaired_faults(self, name: str, version: str | None) -> list[Mismatch]:
        texts = (text for arch in self.now.archs if version for text in builds_of(name).repaired_faults(version, arch))
        return [Mismatch(name, text, Gravity.REPAIRED) for text in texts]

    def _kernel_mismatches(self) -> Iterator[Mismatch]:
        now = self.now
        for name in STACK[1:]:
            if self.build or name in self.request.faulty:
                yield from self._repaired_faults(name, self.versions.get(name))
        if self.build is None:
            if "torch" in self.request.faulty:
                yield Mismatch("torch", f"Some kernels of torch {self.torch} fail on the card.", Gravity.TORCH)
            return
        triton = self.versions.get("triton-windows" if now.platform == "windows" else "triton")
        for arch in now.archs:
            yield from torch_mismatches(self.build, arch)
            if triton and not is_beyond_table(self.torch) and series_of(triton) >= Release.parse(releases()[0].triton):
                yield from triton_mismatches(triton, arch, now.driver, now.platform)

    def _notes(self) -> Iterator[str]:
        installed, newest = self.now.torch, releases()[-1].torch
        if self.build and installed and Release.parse(self.torch) < Release.parse(installed):
            yield f"torch goes back from {installed} to {self.torch}."
        if self.wheels and installed and is_beyond_table(installed):
            yield f"What fits torch {Release.parse(installed)} is a guess: the table ends at {newest}."
