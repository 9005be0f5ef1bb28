"""A stretch of a flattened log, and what can be asked about a place in it."""

import bisect
import functools
import re

from gpuguard._diagnosis.catalogue.places import NO_FRAME
from gpuguard._diagnosis.phrases import Haystack, fold

REACH = 3000  # how far apart, in characters, two parts of one failure may be
_WIDEST_FRAME = 1200  # one frame with its source lines and their prefixes
_LONGEST_EXCERPT = 2500

# How Python, faulthandler, IPython, Colab and rich name a frame; and the start of another traceback.
_FRAME = re.compile(
    r"\.py(?:\"?, line \d{1,6},?|:\d{1,6},?|\]\([^ )]{1,80}\)|) in ([\w<>.]{1,80})"
    r"|\.py\"?, line \d|most recent call last"
)
# Python's own library, torch's dispatch and our patches only pass an error on.
_PASSES_ERRORS_ON = re.compile(
    r"(?:^|lib|python3\.?\d{1,2}t?(?:\.zip)?|\.\.\.)[\\/]?"
    r"(?:(?:json|importlib|encodings|ctypes|concurrent[\\/]?futures|pathlib)[\\/]?\w{1,20}"
    r"|os|pathlib|subprocess|tempfile|shutil|inspect|codecs|getpass|pickle|contextlib|functools|dataclasses|tokenize"
    r"|linecache|genericpath)\.py in "
    r"|torch[\\/]?(?:_ops\.py in (?:__)?call|_library[\\/]?custom_ops|package[\\/]?package_importer)"
    r"|filelock|gpuguard[\\/]?_(?:integrations|packages|toolchain|core|recovery|scope)"
)
# IPython and rich also show the lines round the one that ran, each after its number.
_UNRUN_SOURCE = re.compile(
    r"(?<!->)(?<!\?) \d{1,5} (?:raise [\w.]{1,60}\( ?|assert [^'\"]{1,100}|warnings\.warn\( ?)?[fr]?['\"]$"
)
_KERNEL_EXCERPT = re.compile(r"at \d{1,5}:\d{1,4}:(?!\d)")


class LogWindow:
    def __init__(self, text: str) -> None:
        self._lines = text
        self.text = text.replace("\n", " ")  # a message may be wrapped anywhere
        self.folded = _without_kernel_source(fold(self.text))
        self.haystack = Haystack(self.folded)
        self._places: dict[tuple[str, ...], list[int]] = {}

    def has_near(self, phrases: tuple[str, ...], place: int, before: int = REACH, after: int = REACH) -> bool:
        if phrases not in self._places:
            self._places[phrases] = sorted(match.start() for match in self.haystack.find(phrases))
        places = self._places[phrases]
        return bisect.bisect_left(places, place - before) < bisect.bisect_right(places, place + after)

    def line_round(self, start: int, end: int, reach: int) -> tuple[str, str]:
        """What stands before and after this span on its own line, folded, within `reach` characters."""
        first = max(start - reach, 0)
        first, last = self._lines.rfind("\n", first, start) + 1 or first, self._lines.find("\n", end, end + reach)
        return self.folded[first:start], self.folded[end : last if last >= 0 else end + reach]

    def is_unrun_source(self, place: int) -> bool:
        return self.folded[place - 1] in "'\"" and bool(_UNRUN_SOURCE.search(self.folded, max(place - 140, 0), place))

    def origin(self, place: int) -> str:
        """As "path in function": the innermost frame of the traceback that ends here, of those that can be at fault."""
        index = bisect.bisect_left(self._origins, (place, ""))
        last_frame, origin = self._origins[index - 1] if index else (place, NO_FRAME)
        return origin if place - last_frame <= _WIDEST_FRAME else NO_FRAME

    @functools.cached_property
    def _origins(self) -> list[tuple[int, str]]:
        origins: list[tuple[int, str]] = []
        for frame in _FRAME.finditer(self.folded):
            place, origin = frame.start(), NO_FRAME
            if frame[0].startswith("."):
                path = self.folded[max(place - 160, 0) : place].rpartition(" ")[2].rpartition('"')[2] + ".py"
                origin = f"{path} in {frame[1]}"
                if _PASSES_ERRORS_ON.search(origin):
                    follows = origins and place - origins[-1][0] <= _WIDEST_FRAME
                    origin = origins[-1][1] if follows else NO_FRAME
            origins.append((place, origin))
        return origins


def _without_kernel_source(folded: str) -> str:
    """Blank out the user's source, which Triton quotes between `at LINE:COLUMN:` and a caret."""
    pieces, done = [], 0
    for excerpt in _KERNEL_EXCERPT.finditer(folded):
        start = excerpt.end()
        end = folded.find(" ^ ", start, start + _LONGEST_EXCERPT)
        if start >= done and end >= 0 and folded.find("most recent call last", start, end) < 0:
            pieces += [folded[done:start], "#" * (end - start)]
            done = end
    return "".join([*pieces, folded[done:]])
