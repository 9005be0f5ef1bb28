"""What a Linux library needs and offers, read without loading it.

This runs inside healthy jobs, so it looks symbols up in the file's own hash table. pyelftools would take seconds over
torch's libraries.
"""

from __future__ import annotations

import mmap
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_DYNAMIC, _DYNSYM, _GNU_HASH = 6, 11, 0x6FFFFFF6
_NEEDED, _RPATH, _RUNPATH = 1, 15, 29
_SECTION = struct.Struct("<4xI16xQQI20x")
_SYMBOL = struct.Struct("<IBxH16x")  # name, binding and type, section
_WEAK = 2


class _Section(NamedTuple):
    kind: int
    start: int
    size: int
    link: int


def read_elf(path: Path) -> Elf | None:
    """None: it is unreadable, damaged, or no 64-bit little-endian shared library."""
    try:
        with path.open("rb") as file:
            image = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return Elf(path, image) if image[:6] == b"\x7fELF\x02\x01" else None
    except (OSError, ValueError, LookupError, OverflowError, struct.error):
        return None


class Elf:
    def __init__(self, path: Path, image: mmap.mmap) -> None:
        self.path, self._image = path, image
        start, count = struct.unpack_from("<Q12xH", image, 0x28)
        table = [_Section(*_SECTION.unpack_from(image, start + number * _SECTION.size)) for number in range(count)]
        sections = {section.kind: section for section in table}
        self._symbols, self._hashes = sections[_DYNSYM], sections.get(_GNU_HASH)
        self._strings = table[self._symbols.link]
        entries = list(struct.iter_unpack("<qQ", self._bytes(sections[_DYNAMIC])))
        self.needed = tuple(self._string(value) for tag, value in entries if tag == _NEEDED)
        paths = {tag: self._string(value) for tag, value in entries if tag in (_RPATH, _RUNPATH)}
        # The loader searches RPATH before LD_LIBRARY_PATH, and RUNPATH, which replaces it, after.
        self.yields_to_library_path = _RUNPATH in paths
        search_path = re.sub(r"\$\{?ORIGIN\}?", lambda _: str(path.parent), paths.get(_RUNPATH, paths.get(_RPATH, "")))
        self.folders = tuple(Path(entry) for entry in search_path.split(":") if entry)

    def undefined(self, prefix: str = "") -> Iterator[str]:
        """The symbols without which it does not load."""
        for name, info, section in _SYMBOL.iter_unpack(self._bytes(self._symbols)):
            if name and not section and info >> 4 != _WEAK and (symbol := self._string(name)).startswith(prefix):
                yield symbol

    def defines(self, symbol: str) -> bool:
        numbers = self._bucket(symbol) if self._hashes else range(self._symbols.size // _SYMBOL.size)
        for number in numbers:
            name, _, section = _SYMBOL.unpack_from(self._image, self._symbols.start + number * _SYMBOL.size)
            if section and self._string(name) == symbol:
                return True
        return False

    def newest_glibc(self) -> int:
        """The minor release of glibc 2 that it was linked against."""
        return max(map(int, re.findall(rb"GLIBC_2\.(\d+)", self._bytes(self._strings))), default=0)

    def _bucket(self, symbol: str) -> Iterator[int]:
        assert self._hashes is not None
        code = 5381
        for byte in symbol.encode():
            code = (code * 33 + byte) & 0xFFFFFFFF
        count, first, filter_words = struct.unpack_from("<III", self._image, self._hashes.start)
        buckets = self._hashes.start + 16 + 8 * filter_words
        number = self._word(buckets + 4 * (code % count))
        while number:
            link = self._word(buckets + 4 * (count + number - first))
            if link | 1 == code | 1:
                yield number
            number = 0 if link & 1 else number + 1

    def _word(self, offset: int) -> int:
        return int.from_bytes(self._image[offset : offset + 4], "little") if offset < len(self._image) else 1

    def _bytes(self, section: _Section) -> bytes:
        return self._image[section.start : section.start + section.size]

    def _string(self, offset: int) -> str:
        start = self._strings.start + offset
        return self._image[start : self._image.find(b"\0", start)].decode(errors="replace")
