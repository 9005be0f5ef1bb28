"""Messages written as the tools print them, and the search for them.

In a phrase, `{name}` is one of FIELDS, `{a|b}` a choice, and ` ... ` a gap. Case is ignored. A quote may be of either
kind or lost, and so may the path separator `/`. Every repetition is bounded, so a search takes linear time.
"""

import functools
import itertools
import re
from collections.abc import Iterator

_NUMBER = r"\d{1,10}"
_VERSION = r"\d{1,4}(?:\.\d{1,4}){0,3}(?:[.+]?[a-z][a-z0-9]{0,12}){0,2}"
_TORCH = r"[12]\.\d{1,2}\.\d(?:\.dev\d{8})?(?:\+\w{1,12})?"
_NAME = r"[\w.+-]{0,100}[\w+]"
# A field whose name is in capitals is matched, but is not evidence.
FIELDS = {
    "N": _NUMBER,
    "NAME": _NAME,
    "END": r"(?![.+-]?\w)",
    "HASH": r"[a-z0-9]{32}",
    "MARK": r".{0,3}?",  # a closing quote, in a code page that was read as another
    "PATH": r"[^ ]{0,400}?",
    "SUFFIX": r"[\d.t-]{0,5}",
    "arch": r"sm_?\d{2,3}[af]?",
    "needs_arch": r"sm_?\d{2,3}[af]?",
    "capability": r"\d{1,2}(?:\.|, )\d",
    "card": r"[\w ()-]{1,60}?",
    "built_for": _TORCH,
    "compiler": r"[^'\"]{1,200}?",
    "cuda": _VERSION,
    "driver_cuda": _NUMBER,
    "dtype": _NAME,
    "file": _NAME,
    "flag": _NAME,
    "found": _VERSION,
    "limit": _NUMBER,
    "module": _NAME,
    "name": _NAME,
    "nccl": r"2\.\d{1,2}\.\d{1,2}",
    "ptx": _VERSION,
    "ptxas_reads": _VERSION,
    "python": r"3\.\d{1,2}",
    "required": _NUMBER,
    "status": r"-?\d{1,10}",
    "torch": _TORCH,
    "wanted": _VERSION,
}

_CHOICE = re.compile(r"\{([^{}]*\|[^{}]*)\}")
_SPECIAL = re.compile(r"(\{\w+\}| \.\.\. |['\"]|/|: (?!\.\.\. ))")
_QUOTE = r"(?:['\"]|\?{0,2})"  # a translated tool's own quotes are folded to a question mark for each byte
_PATTERNS = {" ... ": r".{0,400}?", "'": _QUOTE, '"': _QUOTE, "/": r"[\\/]?", ": ": ": ?"}
_NO_DIGITS = str.maketrans("", "", "0123456789")


def spellings(phrase: str) -> list[str]:
    """The phrase with each combination of its choices made."""
    parts = _CHOICE.split(phrase)
    options = [part.split("|") if index % 2 else [part] for index, part in enumerate(parts)]
    return ["".join(choice) for choice in itertools.product(*options)]


def abridged(phrase: str) -> str:
    """The phrase once, with its choices in brackets."""
    return _CHOICE.sub(lambda choice: f"({' | '.join(filter(None, choice[1].split('|')))})", phrase)


def fold(text: str) -> str:
    """Lower-case ASCII, with every character still at its place."""
    return text.encode("ascii", "replace").lower().decode()


class _Spelling:
    def __init__(self, text: str) -> None:
        self._parts = _SPECIAL.split(text.replace("`", ""))
        self.literal = max(self._parts[::2], key=len).lower()
        self.words = sorted(set(" ".join(self._parts[::2]).lower().translate(_NO_DIGITS).split()), key=len)[::-1]
        self.longest_word = self.words[0] if self.words else ""

    @functools.cached_property
    def pattern(self) -> re.Pattern[str]:
        pieces = [_translate(part) if index % 2 else re.escape(part.lower()) for index, part in enumerate(self._parts)]
        return re.compile("".join(pieces))


def _translate(token: str) -> str:
    if token in _PATTERNS:
        return _PATTERNS[token]
    name = token.strip("{}")
    return f"(?:{FIELDS[name]})" if name.isupper() else f"(?P<{name}>{FIELDS[name]})"


@functools.cache
def _prepare(phrases: tuple[str, ...]) -> list[_Spelling]:
    return [_Spelling(text) for phrase in phrases for text in spellings(phrase)]


class Haystack:
    """Folded text. Logs repeat themselves, so its few distinct words rule most phrases out at little cost."""

    def __init__(self, folded: str) -> None:
        self.text = folded
        vocabulary = " ".join(set(folded.translate(_NO_DIGITS).split()))
        self._has_word = functools.cache(vocabulary.__contains__)

    def find(self, phrases: tuple[str, ...]) -> Iterator[re.Match[str]]:
        has_word = self._has_word
        for spelling in _prepare(phrases):
            if has_word(spelling.longest_word) and all(map(has_word, spelling.words)) and spelling.literal in self.text:
                yield from spelling.pattern.finditer(self.text)


def search(phrases: tuple[str, ...], folded: str) -> re.Match[str] | None:
    """The first of the phrases that occurs in a short text."""
    found = (spelling.pattern.search(folded) for spelling in _prepare(phrases) if spelling.literal in folded)
    return next(filter(None, found), None)
