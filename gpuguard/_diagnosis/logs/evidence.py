"""The facts that a log gives about a failure: versions, the card, the path and the library at fault."""

import itertools
import re
from typing import Literal

from gpuguard._diagnosis.catalogue import CAUSES
from gpuguard._diagnosis.catalogue.applications import application_in, callers_in
from gpuguard._diagnosis.catalogue.packages import packages_in
from gpuguard._diagnosis.catalogue.places import NO_FRAME, quoted_path
from gpuguard._diagnosis.phrases import search
from gpuguard._packages import PROFILES

from .window import REACH, LogWindow

System = Literal["windows", "linux"]

# These are looked for all round the message; the first that gives a field counts.
CLUES = (
    "--gpu-name={arch}",
    "your GPU has capability ({capability})",
    "{your device is of CUDA|GPU has compute} capability {capability}",
    "CUDA/v{cuda}/bin/ptxas",
    *(clue for profile in PROFILES for clue in profile.clues),
    "{torch|PyTorch}{ version: |: | |==}{torch}",
    "The PyTorch version ({torch})",
    "incompatible torch version {torch}",
    "NCCL version {nccl}",
)
# An application states these as it starts, far from any failure.
_BANNERS = ("{torch|PyTorch} version{:|:**} {torch}", "{torch|PyTorch}: {torch}")
_MESSAGE = 600
_WINDOWS = re.compile(r"winerror|dll load failed|\.(?:exe|dll|pyd)\b|\b[a-z]:(?:\\|users)|lnk\d{4}|site-packages\\")
_LINUX = re.compile(r"/lib(?:64)?/python|\.so\b|/usr/|/home/|/tmp/")
_PACKAGE = re.compile(r"(?:site|dist)-packages[\\/](\w{1,60})")
_LIBRARY_FILE = re.compile(r"([\w+-]{1,80})(?:\.[\w-]{1,60})?\.(?:so[.\d]{0,10}|dll|pyd): ?$")


def gather(window: LogWindow, match: re.Match[str], codes: tuple[str, ...]) -> dict[str, str]:
    place = match.start()
    evidence = {name: window.text[slice(*match.span(name))] for name in match.groupdict()}
    if match[0].startswith(("[errno", "[winerror")):
        evidence["path"] = quoted_path(window.text[place : place + REACH])
    before = window.text[max(place - 200, 0) : place]
    library = _LIBRARY_FILE.search(before) or _PACKAGE.search(window.origin(place))
    if library and library[1] != "torch":  # nearly every error is raised there, whoever is at fault
        evidence["library"] = library[1]
    start = max(place - REACH // 2, 0)
    for clue in CLUES:
        if found := search((clue,), window.folded[start : place + REACH // 2]):
            for name in found.groupdict():
                evidence.setdefault(name, window.text[start + found.start(name) : start + found.end(name)])
    causes = [CAUSES[code] for code in codes]
    if any(cause.avoidable or cause.tailored_fix for cause in causes):
        evidence |= _callers(window, match, evidence.get("library", ""))
    for cause in reversed(causes):
        evidence |= cause.clues(window.folded[place : place + _MESSAGE]) if cause.clues else {}
    return {name: value for name, value in evidence.items() if value}


def stated_torch(window: LogWindow) -> set[str]:
    return {found["torch"] for found in itertools.islice(window.haystack.find(_BANNERS), 20)}


def _callers(window: LogWindow, match: re.Match[str], library: str) -> dict[str, str]:
    """The package that the message names counts before the one that its traceback ends in."""
    place, text = match.start(), window.folded
    around = text[max(place - REACH, 0) : place + REACH]
    reach = 200 if window.origin(place) == NO_FRAME else REACH
    found = callers_in(text[max(place - reach, 0) : place].rpartition("most recent call last")[2])
    after = text[match.end() : match.end() + 200].partition("traceback")[0]
    if (
        named := packages_in(match[0])
        or packages_in(library.lower())
        or ("package" not in found and packages_in(after))
    ):
        found["package"] = named[0]
    return {**found, "application": application_in(around) or ""}


def system_at(window: LogWindow, place: int) -> System | None:
    """The system that wrote this part of the log, where its paths show it."""
    start, end = max(place - REACH, 0), place + REACH
    if _WINDOWS.search(window.folded, start, end):
        return "windows"
    return "linux" if _LINUX.search(window.folded, start, end) else None
