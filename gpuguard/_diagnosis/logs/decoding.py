"""Bytes from a log file as text."""

import codecs
from collections.abc import Iterable, Iterator


def decode(chunks: Iterable[bytes]) -> Iterator[str]:
    """Every message that matters is ASCII, which survives this in every code page, and in UTF-16 without its NULs."""
    return codecs.iterdecode((chunk.replace(b"\0", b"") for chunk in chunks), "utf-8", "replace")
