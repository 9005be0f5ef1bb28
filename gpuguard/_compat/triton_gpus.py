"""What Triton's published wheels do: the cards that they compile for, and the ptxas that they bundle."""

import re

Version = tuple[int, ...]

_NEWEST_COMMON_ARCH = 90  # every supported Triton compiles for the cards up to Hopper, except those listed here
# The first release that lowers a reduction and a large product for each card.
FIRST_PROVEN: dict[int, Version] = {
    88: (3, 6),
    100: (3, 3),
    101: (3, 4),
    103: (3, 4),
    107: (3, 8),
    110: (3, 5),
    120: (3, 3),
    121: (3, 4),
}
# Its LLVM has the processor's name, but cannot select tcgen05 for it (triton-lang/triton#8473).
ABORTING: dict[int, Version] = {103: (3, 5, 0)}

# Each series' ptxas: its CUDA on Windows and on Linux, then the first card and the CUDA of Linux's second one.
_BUNDLED: dict[Version, tuple[str, str, int | None, str]] = {
    (3, 1): ("12.4", "12.4", None, ""),
    (3, 2): ("12.4", "12.4", None, ""),
    (3, 3): ("12.8", "12.4", 100, "12.8"),
    (3, 4): ("12.8", "12.8", None, ""),
    (3, 5): ("12.8", "12.8", None, ""),
    (3, 6): ("12.8", "12.8", 100, "12.9"),
    (3, 7): ("12.8", "12.8", 100, "13.1"),
    (3, 8): ("12.9", "12.9", 100, "13.3"),
    (3, 9): ("", "12.9", 90, "13.4"),
}


def bundled_ptxas(triton_version: str, arch: int, *, windows: bool) -> tuple[str, str] | None:
    """The file that the published wheel takes for this card, and that file's CUDA release."""
    if (row := _BUNDLED.get(parse_version(triton_version)[:2])) is None:
        return None
    on_windows, on_linux, first_arch, second = row
    if windows:
        return "ptxas.exe", on_windows
    return ("ptxas-blackwell", second) if first_arch and arch >= first_arch else ("ptxas", on_linux)


def parse_version(version: str) -> Version:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def is_proven(triton_version: str, arch: int) -> bool | None:
    """False: the published wheel fails, though a vendor's fork of that number may not. None: the card is not listed."""
    if arch not in FIRST_PROVEN:
        return arch <= _NEWEST_COMMON_ARCH or None
    version = parse_version(triton_version)
    return version >= FIRST_PROVEN[arch] and version != ABORTING.get(arch)
