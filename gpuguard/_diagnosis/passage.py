"""A stretch of a flattened log, and what can be asked about a place in it."""

from __future__ import annotations

import bisect
import functools
import re

from .phrases import Haystack, fold, search

REACH = 3000  # how far apart, in characters, two parts of one failure may be
_WIDEST_FRAME = 1200  # one frame with its source lines and their prefixes

# Python's, faulthandler's, IPython's and rich's way to name a frame; and the start of another traceback.
_FRAME = re.compile(r"\.py(?:\"?, line \d{1,6},?|:\d{1,6},?|) in ([\w<>.]{1,80})|\.py\", line \d|most recent call last")
_PASSES_ERRORS_ON = re.compile(
    r"(?:^|lib|python3\.?\d{1,2}t?(?:\.zip)?|\.\.\.)[\\/]?"
    r"(?:json|importlib|encodings|ctypes|concurrent|pathlib|os|subprocess|tempfile|shutil|inspect|codecs|getpass|pickle"
    r"|contextlib|functools|tokenize|linecache|genericpath)(?:[\\/]?(?:futures[\\/]?)?\w{1,20})?\.py$|filelock"
)
# IPython and rich also show the lines round the one that ran, each after its number.
_UNRUN_SOURCE = re.compile(
    r"(?<![>?]) \d{1,5} (?:raise [\w.]{1,60}\( ?(?:\d{1,5} )?|assert [^'\"]{1,100}|warnings\.warn\( ?)?[fr]?['\"]$"
)
_KERNEL_EXCERPT = re.compile(r"at \d{1,5}:\d{1,4}: ?(?:(?!traceback \(most|compilationerror).){0,2000}? \^ ")


class Passage:
    def __init__(self, text: str) -> None:
        self.text = text
        self.folded = _KERNEL_EXCERPT.sub(lambda excerpt: "#" * len(excerpt[0]), fold(text))
        self.haystack = Haystack(self.folded)
        self._places: dict[tuple[str, ...], list[int]] = {}

    def has_near(self, phrases: tuple[str, ...], place: int, before: int = REACH, after: int = REACH) -> bool:
        if phrases not in self._places:
            self._places[phrases] = sorted(match.start() for match in self.haystack.find(phrases))
        places = self._places[phrases]
        return bisect.bisect_left(places, place - before) < bisect.bisect_right(places, place + after)

    def is_unrun_source(self, place: int) -> bool:
        return bool(_UNRUN_SOURCE.search(self.folded, max(place - 140, 0), place))

    def was_raised_in(self, phrases: tuple[str, ...], place: int) -> bool:
        index = bisect.bisect_left(self._origins, (place, ""))
        if not index:
            return False
        last_frame, origin = self._origins[index - 1]
        return place - last_frame <= _WIDEST_FRAME and bool(search(phrases, origin))

    @functools.cached_property
    def _origins(self) -> list[tuple[int, str]]:
        """For each frame, its place and the innermost frame so far that is not in Python's own library."""
        origins: list[tuple[int, str]] = []
        for frame in _FRAME.finditer(self.folded):
            origin = ""
            if frame[0].startswith("."):
                path = re.split('[ "]', self.folded[max(frame.start() - 160, 0) : frame.start()])[-1] + ".py"
                origin = f"{path} in {frame[1]}"
                if origins and frame.start() - origins[-1][0] <= _WIDEST_FRAME and _PASSES_ERRORS_ON.search(path):
                    origin = origins[-1][1]
            origins.append((frame.start(), origin))
        return origins
