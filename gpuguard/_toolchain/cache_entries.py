"""Damage in a cache file, found before it is used: the loaders trust a file's header, and may crash on half a file."""

import json
import re
import struct
import sys
from collections.abc import Mapping
from pathlib import Path

from gpuguard._core.containment import contained
from gpuguard._machine.binaries import is_damaged

from .cache_faults import damaged

_MODULE_SUFFIXES = (".so", ".pyd")
_TEXT_SUFFIXES = (".source", ".ttir", ".ttgir", ".llir", ".glir")
_ELF = b"\x7fELF"
_PTX_ASIDES = re.compile(rb'//.*|"[^"\n]*"')
# A file that cannot be read is the cache's fault, which the caller repairs.
as_a_check = contained("cache", "checking a compiler cache", passing=(OSError,))


@as_a_check
def check_kernel(files: Mapping[str, str]) -> None:
    """Raise if one of a compiled Triton kernel's files is damaged or missing."""
    paths = {Path(name).suffix: Path(path) for name, path in files.items()}
    if ".json" not in paths:
        return  # Triton takes that for a miss
    metadata = _read_object(paths[".json"])
    target = metadata.get("target")
    if ".cubin" in paths and not (isinstance(target, dict) and "name" in metadata):
        raise damaged(paths[".json"], "it is not a kernel's metadata")
    if ".cubin" not in paths and isinstance(target, dict) and target.get("backend") == "cuda":
        raise damaged(paths[".json"], "the kernel's cubin is missing")
    for path in paths.values():
        if path.suffix != ".json":
            check_file(path)


@as_a_check
def check_file(path: str | Path) -> None:
    """Raise if a file of a kind that the caches hold is damaged. Other kinds pass."""
    path = Path(path)
    if path.suffix == ".json":  # other libraries keep theirs in Triton's cache too, of any shape
        _read_json(path)
    elif path.suffix == ".best_config":
        _read_object(path)
    elif path.suffix in _MODULE_SUFFIXES:
        _check_module(path)
    elif path.suffix in (".cubin", ".ptx"):
        check_code(path, path.read_bytes())
    elif path.suffix in _TEXT_SUFFIXES:
        _read_text(path)


@as_a_check
def check_code(path: str | Path, code: bytes) -> None:
    """Raise unless this is a whole cubin, or whole PTX, which takes a cubin's place where the driver assembles it."""
    if not (_is_whole_elf(code) if code.startswith(_ELF) else _is_whole_ptx(code)):
        raise damaged(path, "it is cut short, or is not a kernel's code")


@as_a_check
def check_source(path: str, expected: str) -> None:
    """Raise if generated source is not what Inductor wrote. People edit these files to debug, and their edits pass."""
    try:
        actual = _read_text(Path(path)).strip()
    except FileNotFoundError:
        return
    expected = expected.strip()
    if actual == expected:
        return
    if expected.startswith(actual) or len(actual) < len(expected) // 2 or "\0" in actual:
        raise damaged(path, "it is cut short, or holds something else")
    if path.endswith(".py"):
        try:
            compile(actual, path, "exec", dont_inherit=True)
        except SyntaxError as error:
            raise damaged(path, error) from None


def _read_text(path: Path) -> str:
    try:
        return path.read_text()  # in the locale's encoding, as Triton and Inductor write and read it
    except UnicodeDecodeError as error:
        raise damaged(path, error) from None


def _read_json(path: Path) -> object:
    try:
        return json.loads(_read_text(path))
    except ValueError as error:
        raise damaged(path, error) from None


def _read_object(path: Path) -> dict[str, object]:
    if not isinstance(content := _read_json(path), dict):
        raise damaged(path, "it is not a JSON object")
    return content


def _is_whole_ptx(code: bytes) -> bool:
    if code.count(b"{") != code.count(b"}"):
        code = _PTX_ASIDES.sub(b"", code)
    return b".entry" in code and b"\0" not in code and 0 < code.count(b"{") == code.count(b"}")


def _is_whole_elf(image: bytes) -> bool:
    """One of its two tables comes last. A crash can also leave a file of the right length, filled up with zeros."""
    try:
        segments, sections, *shapes = struct.unpack_from("<QQ6xHHHH", image, 0x20)
    except struct.error:
        return False
    tables = ((segments, *shapes[:2]), (sections, *shapes[2:]))
    end, entry_size = max((start + size * count, size) for start, size, count in tables)
    return bool(sections) and end <= len(image) and any(image[end - entry_size : end])


def _check_module(path: Path) -> None:
    image = path.read_bytes()
    if is_damaged(path) or (image.startswith(_ELF) and not _is_whole_elf(image)):
        raise damaged(path, "it is cut short, or is not a compiled module")
    # Older Tritons give every Python the same file name, and such a module can load and only then go wrong.
    if path.stem in ("cuda_utils", "__triton_launcher") and _is_for_another_python(image):
        raise damaged(path, "it was built for another Python")


def _is_for_another_python(image: bytes) -> bool:
    if set(re.findall(rb"python3(\d+)t?\.dll", image)) - {b"%d" % sys.version_info.minor}:
        return True
    # From 3.13 on, the headers no longer rename this function, which older Pythons need for a '#' format.
    return sys.version_info < (3, 13) and b"ss#i" in image and b"_PyArg_ParseTuple_SizeT" not in image
