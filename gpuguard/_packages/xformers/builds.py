"""Which index has xformers for a torch, and the operators that a release would wrongly choose."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from packaging.version import InvalidVersion, Version

from gpuguard._compat.builds import INDEX, TorchRelease
from gpuguard._compat.companions import BuiltWithTorch
from gpuguard._compat.install import InstallConstraints
from gpuguard._compat.toolkits import Release
from gpuguard._compat.wheels import Wheel
from gpuguard._core.fixes import Install

from .rules import why_operator_unsupported

_PLAIN_CUDA = 12  # what the wheel of a plain install links against, in every release of the table


def mslk_for(variant: str) -> Install:
    """A plain install gets an empty placeholder of that name."""
    return Install(("mslk",), f"{INDEX}/{variant}", upgrade=True, no_deps=True)


class _Xformers(BuiltWithTorch):
    def _row(self, version: str) -> Any:
        try:
            rows = reversed(self.table["releases"])
            return next((row for row in rows if Version(row["since"]) <= Version(version)), {})
        except InvalidVersion:
            return {}

    def wheel(self, release: TorchRelease, variant: str, platform: str) -> Wheel | None:
        plain = Wheel(self.name, release.companions[self.name], shares_its_version=True)
        places = self._row(plain.version).get(platform, [])
        if "plain" in places and variant.startswith(f"cu{_PLAIN_CUDA}"):
            return replace(plain, variant=variant if variant in places else "")
        folder = "cu130" if variant.startswith("cu13") else variant  # it needs only the same major version
        return replace(plain, variant=folder, is_plain=False) if folder in places else None

    def instead_of(self, wheel: Wheel, torch: str) -> tuple[Wheel, ...]:
        runtime = self._row(wheel.version).get("plain_runtime")
        if not runtime or wheel.variant.startswith(("cu11", f"cu{_PLAIN_CUDA}")):
            return ()
        return replace(wheel, variant="", is_plain=True), Wheel(f"nvidia-cuda-runtime-cu{_PLAIN_CUDA}", runtime)

    def within_pins(self, wheel: Wheel, torch: str, now: InstallConstraints) -> Wheel | None:
        """Each post-release fits the torch, so an application that takes this torch gets the one that it pins."""
        owners = {pin.owner for pin in now.pins if pin.package == "torch" and pin.allows(torch)}
        for pin in now.pins:
            pinned = str(pin.versions).removeprefix("==")
            is_same_release = pinned.partition(".post")[0] == wheel.version.partition(".post")[0]
            if pin.package == self.name and pin.owner in owners and is_same_release:
                return replace(wheel, version=pinned)
        return wheel

    def repaired_faults(self, version: str, arch: int) -> Iterator[str]:
        for operator in self._row(version).get("operators", ()):
            if reason := why_operator_unsupported(operator, (), arch):
                yield f"xformers {version} chooses the operator {operator}, which {reason}; gpuguard takes another."


BUILDS = _Xformers("xformers", usual_cuda=_PLAIN_CUDA, takes_new_triton_from=Release(2, 7))
