"""One wheel of the stack, and the index that has it."""

from dataclasses import dataclass, field

from gpuguard._core.fixes import Install

from .builds import INDEX
from .toolkits import Release


@dataclass(frozen=True)
class Wheel:
    name: str
    version: str  # without a local part; for triton-windows a minor release, any of whose wheels serves
    variant: str = ""  # the folder of PyTorch's index that has it, such as "cu128"
    is_tagged: bool = False  # there its version ends in +variant
    is_plain: bool = True  # the default index's wheel of this version serves
    is_reinstall: bool = False  # this version is installed, as another build or damaged
    shares_its_version: bool = field(default=False, compare=False)  # pip cannot tell it from its other builds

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
        is_forced = self.is_reinstall or self.shares_its_version
        return Install((self.requirement,), self.index, no_deps=True, reinstall=is_forced)


def triton_windows_requirement(series: str) -> str:
    major, minor = Release.parse(series)
    return f"triton-windows>={major}.{minor},<{major}.{minor + 1}"
