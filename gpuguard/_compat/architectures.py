"""Which compiled code runs on which card. An architecture is a number: 86 is sm_86."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from .toolkits import Release

# Tegra chips take only their own cubins, and those run nowhere else. CUDA 13 renamed sm_101 to sm_110.
_TEGRA = frozenset({53, 62, 72, 87, 110})
_RENAMED = {101: 110}
# From this toolkit on, Xavier and Orin also take the cubins of their family's other cards.
_UNIFIED_TEGRA, _FIRST_UNIFIED_CUDA = frozenset({72, 87}), Release(13, 2)

_TARGET = re.compile(r"(?:(sm|compute)_)?(\d+)\.?(\d)([af]?)(\+PTX)?", re.IGNORECASE)


class Target(NamedTuple):
    """One compiled form of a kernel."""

    arch: int
    suffix: str = ""  # "a": this architecture only; "f": its family
    is_ptx: bool = False

    def __str__(self) -> str:
        return f"{'compute' if self.is_ptx else 'sm'}_{self.arch}{self.suffix}"

    def runs_on(self, gpu: int, cuda: Release | None = None) -> bool:
        """For PTX, this is whether it can be assembled for the card; the driver must also know its version.

        `cuda` is the toolkit that compiled it, where that is known.
        """
        built, gpu = _RENAMED.get(self.arch, self.arch), _RENAMED.get(gpu, gpu)
        if built == gpu:
            return True
        if built > gpu or self.suffix == "a":
            return False
        if self.is_ptx and not self.suffix:
            return True
        is_unified = gpu in _UNIFIED_TEGRA and cuda is not None and cuda >= _FIRST_UNIFIED_CUDA
        return built // 10 == gpu // 10 and built not in _TEGRA and (gpu not in _TEGRA or is_unified)


def parse_targets(text: str) -> tuple[Target, ...]:
    """Read torch's `sm_80 sm_90a compute_90` or TORCH_CUDA_ARCH_LIST's `8.0;9.0a+PTX`, skipping anything else."""
    targets = []
    for word in re.split(r"[\s;,]+", text):
        if match := _TARGET.fullmatch(word):
            kind, major, minor, suffix, plus_ptx = match.groups()
            targets.append(Target(int(major + minor), suffix, kind == "compute"))
            if plus_ptx:
                targets.append(Target(int(major + minor), suffix, is_ptx=True))
    return tuple(targets)


def covers(targets: Iterable[Target], gpu: int, cuda: Release | None = None) -> bool:
    return any(target.runs_on(gpu, cuda) for target in targets)
