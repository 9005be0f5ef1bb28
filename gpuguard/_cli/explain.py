"""Name the cause of the toolchain errors in a log, or print the page of one code."""

import argparse
import contextlib
import difflib
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from gpuguard._core.journal import SCHEMA
from gpuguard._core.record import Diagnosis, as_json
from gpuguard._core.render import encodable, printable, render

LARGEST_LOG = 10**9
_CHUNK = 1 << 18
_ARCHIVES = {
    b"\x1f\x8b": "gzip",
    b"PK\x03\x04": "zip",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"BZh9": "bzip2",
}
_NEVER_IN_TEXT = re.compile(rb"[\x01-\x06\x0e-\x1a\x1c-\x1f]")
_WORDS = re.compile(rb"\A(?:\xff\xfe|\xfe\xff)|\A[^\x01-\x03]{0,4000}?(?:[A-Za-z]{2,20}:? ){3}")
_TOO_LARGE = "it is larger than 1 GB; pipe in a part of it, as with `tail -c 100M LOG | gpuguard explain -`"
_NOTHING_FOUND = "No toolchain fault that gpuguard knows shows in this log."
_OWN_FAULT = "It shows a fault of the program's own: a lack of memory, a failed assertion or a bad address on the GPU."


class _UnreadableError(Exception):
    pass


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="FILE|-|CODE", help="a log of up to 1 GB, - for standard input, or a code")
    parser.add_argument("--here", action="store_true", help="the log is from this machine: let its facts decide")
    parser.add_argument("--json", action="store_true", help="print the diagnoses as JSON")


def main(arguments: argparse.Namespace) -> int:
    from gpuguard._diagnosis.catalogue import CAUSES
    from gpuguard._diagnosis.logs import decoding, matcher, ranking

    source: str = arguments.source
    code = source.strip().lower().replace("_", "-")
    if code in CAUSES and not os.path.isfile(source):
        _show_page(code, as_json_document=arguments.json)
        return 0
    try:
        with _open(source) as file:
            scanned = matcher.scan(_require_words(decoding.decode(_chunks(file))))
    except (OSError, _UnreadableError) as error:
        reason = (isinstance(error, OSError) and error.strerror) or str(error)
        if isinstance(error, FileNotFoundError) or (isinstance(error, OSError) and " " in source):
            reason += _hint(code, CAUSES)
        name = "standard input" if source == "-" else repr(source[:200])
        print(encodable(printable(f"gpuguard explain: cannot read {name}: {reason}"), sys.stderr), file=sys.stderr)
        return 2
    diagnoses = (ranking.rank_here if arguments.here else ranking.rank)(scanned.matches)
    if arguments.json:
        _print_json(diagnoses)
    elif diagnoses:
        print(encodable("\n\n".join(map(render, diagnoses)), sys.stdout))
    else:
        print(f"{_NOTHING_FOUND} {_OWN_FAULT}" if scanned.shows_user_error else _NOTHING_FOUND)
    return 0


def _open(source: str) -> contextlib.AbstractContextManager[BinaryIO]:
    if source != "-":
        return open(source, "rb")
    if sys.stdin is None:
        raise _UnreadableError("it is closed")
    if sys.stdin.isatty():
        print(f"Paste the log, then press {'Ctrl+Z, Enter' if sys.platform == 'win32' else 'Ctrl+D'}.", file=sys.stderr)
    return contextlib.nullcontext(sys.stdin.buffer)


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    with contextlib.suppress(OSError):  # a stream that is no file
        if os.fstat(file.fileno()).st_size > LARGEST_LOG:
            raise _UnreadableError(_TOO_LARGE)
    size = 0
    while chunk := file.read(_CHUNK):
        if not size:
            _require_text(chunk)
        size += len(chunk)
        if size > LARGEST_LOG:
            raise _UnreadableError(_TOO_LARGE)
        yield chunk
        if len(chunk) < _CHUNK and file.isatty():  # another read would wait for a second Ctrl+D
            break


def _require_text(start: bytes) -> None:
    for magic, kind in _ARCHIVES.items():
        if start.startswith(magic):
            raise _UnreadableError(f"it is a {kind} archive: unpack it first")
    sample = start.replace(b"\0", b"")
    # In UTF-16, half the bytes of Cyrillic are controls too.
    if len(_NEVER_IN_TEXT.findall(sample)) > 2 + len(sample) // 25 and not _WORDS.search(sample):
        raise _UnreadableError("it is a binary file, not a log")


def _require_words(pieces: Iterable[str]) -> Iterator[str]:
    is_blank = True
    for piece in pieces:
        is_blank = is_blank and not piece.strip("\ufeff\ufffd \t\r\n")
        yield piece
    if is_blank:
        raise _UnreadableError("it is empty; Python prints errors to standard error, so keep them with `2>&1`")


def _hint(word: str, codes: Iterable[str]) -> str:
    if similar := difflib.get_close_matches(word[:100], list(codes), n=1, cutoff=0.7):
        return f". Did you mean the code {similar[0]}?"
    return ". To explain the text of an error, pipe it to `gpuguard explain -`." if " " in word else ""


def _show_page(code: str, *, as_json_document: bool) -> None:
    from rich.console import Console
    from rich.markdown import Markdown

    from gpuguard._diagnosis.catalogue import CAUSES, describe
    from gpuguard._diagnosis.pages import page

    text = page(CAUSES[code])
    if as_json_document:
        _print_json([describe(code)], page=text)
    elif sys.stdout.isatty():
        Console().print(Markdown(text))
    else:
        print(text, end="")


def _print_json(diagnoses: list[Diagnosis], **more: str) -> None:
    print(json.dumps({"schema": SCHEMA, "diagnoses": list(map(as_json, diagnoses)), **more}, indent=2))
