"""What a native library's own bytes say, without loading it: a bad one could end this process."""

import mmap
import struct
from collections.abc import Iterator
from pathlib import Path

from gpuguard._compat.toolkits import Release

_HEADER_BYTES = 4096
_IMPORT_TABLE = 120  # its place in the optional header of PE32+
_VERSION_RESOURCE = b"\xbd\x04\xef\xfe"  # VS_FIXEDFILEINFO


def _header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEADER_BYTES)


def _pe_header(header: bytes) -> int:
    offset: int = struct.unpack_from("<I", header, 0x3C)[0]
    return offset


def is_damaged(path: Path) -> bool:
    """Whether a library is unreadable, of no known format, or shorter than its own header says."""
    try:
        header = _header(path)
        if header.startswith(b"\x7fELF"):
            start, size, count = struct.unpack_from("<Q10xHH", header, 0x28)  # the table of sections comes last
            return bool(path.stat().st_size < start + size * count)
        if header.startswith(b"MZ"):
            count, optional_size = struct.unpack_from("<H12xH", header, _pe_header(header) + 6)
            last_section = _pe_header(header) + 24 + optional_size + 40 * (count - 1)
            return bool(path.stat().st_size < sum(struct.unpack_from("<II", header, last_section + 16)))
    except (OSError, struct.error):
        return True
    return not header.startswith((b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe"))  # macOS


def linker_version(path: Path) -> Release | None:
    """The release of MSVC that linked a Windows library."""
    try:
        header = _header(path)
        return Release(*struct.unpack_from("<BB", header, _pe_header(header) + 26)) if header[:2] == b"MZ" else None
    except (OSError, struct.error):
        return None


def imported_dlls(path: Path) -> set[str] | None:
    """The libraries that a 64-bit Windows library links, in lower case. None: it is no such library."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
            return set(_imported_dlls(image)) if image[:2] == b"MZ" else None
    except (OSError, ValueError, struct.error):
        return None


def _imported_dlls(image: mmap.mmap) -> Iterator[str]:
    header = _pe_header(image[:_HEADER_BYTES])
    count, optional_size = struct.unpack_from("<H12xH", image, header + 6)
    sections = [struct.unpack_from("<12xI4xI", image, header + 24 + optional_size + 40 * n) for n in range(count)]

    def offset(address: int) -> int:
        start, in_file = max(section for section in sections if section[0] <= address)
        return int(address - start + in_file)

    table = struct.unpack_from("<I", image, header + 24 + _IMPORT_TABLE)[0]
    while table and (name := struct.unpack_from("<12xI", image, offset(table))[0]):
        yield image[offset(name) : image.find(b"\0", offset(name))].decode(errors="replace").lower()
        table += 20


def file_version(path: Path) -> Release | None:
    """The version in a small Windows library's resources."""
    try:
        image = path.read_bytes()
        minor, major = struct.unpack_from("<HH", image, image.rindex(_VERSION_RESOURCE) + 8)
    except (OSError, ValueError, struct.error):
        return None
    return Release(major, minor)
