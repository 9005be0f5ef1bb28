"""Which cards a compiled library holds CUDA code for, from the headers of its fat binaries."""

import contextlib
import mmap
import struct
from pathlib import Path

from gpuguard._compat.architectures import Target

_MAGIC = struct.pack("<IHH", 0xBA55ED50, 1, 16)  # with the header's version and size
_HEADER = struct.Struct("<8xQ")
_ENTRY = struct.Struct("<H2xIQ12xI8xQ")
_PTX, _CUBIN = 1, 2
_SUFFIXES = {1 << 20: "a", 1 << 21: "f"}
_MAX_GAP = 1 << 16  # the linker lays the fat binaries end to end


def read_targets(library: Path) -> tuple[Target, ...]:
    """Those of any of its kernels. Empty: unknown. It reads a few pages for each source file, not the whole library."""
    targets: set[Target] = set()
    with (
        contextlib.suppress(OSError, ValueError, struct.error),
        library.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image,
    ):
        start = image.find(_MAGIC)
        while start >= 0:
            at = start + _HEADER.size
            end = at + _HEADER.unpack_from(image, start)[0]
            while at < end:
                kind, header_size, size, arch, flags = _ENTRY.unpack_from(image, at)
                if kind in (_PTX, _CUBIN):
                    suffix = next((letter for flag, letter in _SUFFIXES.items() if flags & flag), "")
                    targets.add(Target(arch, suffix, kind == _PTX))
                at += max(header_size + size, _ENTRY.size)
            start = image.find(_MAGIC, end, end + _MAX_GAP)
        return tuple(sorted(targets))
    return ()
