"""Which package a failure is about, from the names in its message and its traceback."""

import functools
import re

from gpuguard._packages import PROFILES

_WORDS = {each.name: each.words for each in PROFILES if each.words}
_NAMES = list(_WORDS)
# The top-level modules whose own errors the catalogue describes, or which pass such errors on.
LIBRARIES = {
    "torch",
    "functorch",
    "triton",
    "gpuguard",
    "pynvml",
    *(name for each in PROFILES for name in each.modules),
}


@functools.cache
def _any_package() -> re.Pattern[str]:
    return re.compile("|".join(f"({words})" for words in _WORDS.values()))


def packages_in(folded: str) -> list[str]:
    """In the text's order."""
    return [_NAMES[(found.lastindex or 1) - 1] for found in _any_package().finditer(folded)]
