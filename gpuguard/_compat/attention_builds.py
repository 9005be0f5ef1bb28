"""What the build of an attention package must fit."""

from typing import NamedTuple

from gpuguard._core.fixes import Manual, Step

from .attention import FIRST_FLASH
from .toolkits import Release

REPLACE = ("pip", "install", "--force-reinstall", "--no-deps")
BUILD = (*REPLACE, "--no-build-isolation", "--no-cache-dir")


class Stack(NamedTuple):
    """What a build must fit."""

    torch: str
    cuda: Release | None
    python: Release
    platform: str
    archs: tuple[int, ...]
    glibc: Release | None = None

    def __str__(self) -> str:
        return f"torch {Release.parse(self.torch)}, CUDA {self.cuda} and Python {self.python} on {self.platform}"


def without_a_card(title: str, stack: Stack) -> list[Step]:
    if stack.cuda is None:
        return [Manual(f"No {title} is published for a torch without CUDA. Use torch's own attention.")]
    if stack.archs and min(stack.archs) < FIRST_FLASH:
        where = f"sm_{min(stack.archs)}; it needs sm_{FIRST_FLASH} or later"
        return [Manual(f"No {title} is published for {where}. Use torch's own attention, as gpuguard does.")]
    return []
