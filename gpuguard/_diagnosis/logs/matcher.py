"""Searching for the patterns in a text of any size, and sorting causes from their consequences."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from gpuguard._diagnosis import catalogue
from gpuguard._diagnosis.catalogue import CAUSES, user_errors
from gpuguard._diagnosis.catalogue.entries import ErrorPattern, Phrases, Weight
from gpuguard._diagnosis.catalogue.places import quoted_path
from gpuguard._diagnosis.phrases import search

from . import notices
from .cleaning import flatten
from .evidence import System, gather, stated_torch, system_at
from .window import REACH, LogWindow

BLOCK = 1 << 18
_MARGIN = 3 * REACH  # each block is read with this much of its neighbours
_JUST_BEFORE = 220
_ONE_MESSAGE = 120

# Given a message's codes, its place and the text before it: those of the codes that count there.
Admit = Callable[[tuple[str, ...], int, str], tuple[str, ...]]


def _read_own_message(text: str) -> tuple[str, ...]:
    code = text.partition("[gpuguard] ")[2].partition(":")[0]
    return (code,) if code in CAUSES else ()


PATTERNS = (
    *catalogue.PATTERNS,
    ErrorPattern("", "GuardError: [gpuguard] {NAME}: ", read=_read_own_message),
    ErrorPattern("", "[gpuguard] {NAME}: ", weight=Weight.WARNING, read=_read_own_message),
)


@dataclass(frozen=True, eq=False)
class Match:
    """One failure, and the causes that fit it, most likely first."""

    codes: tuple[str, ...]
    pattern: ErrorPattern
    place: int
    weight: Weight
    needs_facts: bool
    evidence: dict[str, str]
    system: System | None


@dataclass(frozen=True)
class ScanResult:
    matches: list[Match]  # the gravest first, then in the log's order, which puts a cause before its wrappers
    shows_user_error: bool


def scan(pieces: Iterable[str], admit: Admit | None = None) -> ScanResult:
    """Read a text that comes in pieces of any size."""
    first: dict[tuple[ErrorPattern, tuple[str, ...], Weight], Match] = {}
    shows_user_error, error, is_error_ours = False, None, False
    torches: set[str] = set()
    for offset, window, start, end in _windows(pieces):
        torches |= stated_torch(window) if len(torches) < 2 else set()
        shows_user_error = shows_user_error or any(window.haystack.find(user_errors.FATAL))
        if later := notices.last_error(window, offset, start, end):
            error, is_error_ours = later, False
        for pattern, codes, found in _occurrences(window, start, end):
            place = offset + found.start()
            if admit:
                codes = admit(codes, place, window.text[max(found.start() - REACH, 0) : found.start()])
            if not codes:
                continue
            is_error_ours = is_error_ours or (error is not None and 0 <= place - error.place < _ONE_MESSAGE)
            weight = _weigh(pattern, window, found)
            known = first.get((pattern, codes, weight))
            if known is None or place < known.place:
                evidence, system = gather(window, found, codes), system_at(window, found.start())
                if known and known.place - place < REACH:  # another of the pattern's messages, from the same failure
                    evidence |= known.evidence
                first[pattern, codes, weight] = Match(
                    codes, pattern, place, weight, pattern.needs_facts, evidence, system
                )
    stated = {"torch": torches.pop()} if len(torches) == 1 else {}  # several leave open which one failed
    matches = [replace(match, evidence=stated | match.evidence) for match in first.values()]
    return ScanResult(_to_blame(matches, None if is_error_ours else error), shows_user_error)


def _weigh(pattern: ErrorPattern, window: LogWindow, found: re.Match[str]) -> Weight:
    was_survived = pattern.weight == Weight.FAILURE and notices.was_survived(window, *found.span())
    return Weight.WARNING if was_survived else pattern.weight


def _to_blame(matches: list[Match], error: notices.LastError | None) -> list[Match]:
    """`error` is the one that the log ends in, where no pattern fits it."""
    causes = _root_causes([match for match in matches if match.weight < Weight.NOTICE])
    if error is None or any(match.weight == Weight.FAILURE for match in causes):
        return causes
    return [
        match
        for match in causes
        if match.place > error.place or notices.can_lead_to(match.codes[0], match.evidence.get("package"), error)
    ]


def _root_causes(matches: list[Match]) -> list[Match]:
    """Fold each match into the gravest one that explains it, which inherits its rank and its evidence."""
    kept = dict(enumerate(sorted(matches, key=_rank)))
    for key in sorted(kept, key=lambda key: (len(kept[key].codes), key), reverse=True):  # the vaguest first
        symptom = kept[key]
        other = next((other for other in kept if other != key and _explains(kept[other], symptom)), None)
        if other is not None:
            cause = kept[other]
            weight, place = min(_rank(cause), _rank(kept.pop(key)))
            kept[other] = replace(
                cause,
                weight=weight,
                place=place,
                needs_facts=cause.needs_facts and symptom.needs_facts,
                evidence={**symptom.evidence, **cause.evidence},
                system=cause.system or symptom.system,
            )
    return sorted(kept.values(), key=_rank)


def _rank(match: Match) -> tuple[Weight, int]:
    return match.weight, match.place


def _explains(cause: Match, symptom: Match) -> bool:
    if _says_why(cause, symptom) or _says_why(symptom, cause):
        return _says_why(cause, symptom)
    is_named = cause.codes[0] in symptom.pattern.explained_by and len(cause.codes) <= len(symptom.codes)
    return is_named or set(cause.codes) <= set(symptom.codes)


def _says_why(cause: Match, symptom: Match) -> bool:
    """A failure with a reason of its own explains a catch-all, even where that reason leaves several causes open."""
    has_reason = cause.weight == Weight.FAILURE and not cause.pattern.explained_by
    return has_reason and cause.codes[0] in symptom.pattern.explained_by


def _occurrences(
    window: LogWindow, start: int, end: int
) -> Iterator[tuple[ErrorPattern, tuple[str, ...], re.Match[str]]]:
    taken = set()
    for pattern in PATTERNS:
        for found in window.haystack.find(pattern.messages):
            place = found.start()
            if start <= place < end and place not in taken and _fits(pattern, window, place):
                taken.add(place)
                if codes := pattern.read(window.folded[place : place + 2 * REACH]) if pattern.read else pattern.codes:
                    yield pattern, codes, found


def _fits(pattern: ErrorPattern, window: LogWindow, place: int) -> bool:
    return (
        (not pattern.raised_in or _holds(window.origin(place), pattern.raised_in))
        and (not pattern.after or window.has_near(pattern.after, place, _JUST_BEFORE, 0))
        and (not pattern.near or window.has_near(pattern.near, place))
        and (not pattern.about or _holds(quoted_path(window.folded[place : place + REACH]), pattern.about))
        and not (pattern.unless and window.has_near(pattern.unless, place))
        and not window.is_unrun_source(place)
    )


@functools.lru_cache(maxsize=1024)
def _holds(text: str, phrases: Phrases) -> bool:
    return bool(search(phrases, text))


def _windows(pieces: Iterable[str]) -> Iterator[tuple[int, LogWindow, int, int]]:
    """Overlapping windows: each with its offset in the flattened text, and the span that is its own."""
    text, offset, start = " ", 0, 0
    for block in _blocks(pieces):
        if flat := flatten(block):
            text += flat + ("\n" if block.endswith("\n") else " ")
        if len(text) >= BLOCK // 2:
            end = len(text) - _MARGIN
            yield offset, LogWindow(text), start, end
            text, offset, start = text[end - _MARGIN :], offset + end - _MARGIN, _MARGIN
    yield offset, LogWindow(text), start, len(text)


def _blocks(pieces: Iterable[str]) -> Iterator[str]:
    """The text in blocks of bounded size, cut between lines or at least between words."""
    rest = ""
    for piece in pieces:
        for index in range(0, len(piece), BLOCK):
            rest += piece[index : index + BLOCK]
            while len(rest) > BLOCK:
                cut = rest.rfind("\n", BLOCK // 2, BLOCK) + 1 or rest.rfind(" ", BLOCK // 2, BLOCK) + 1 or BLOCK
                yield rest[:cut]
                rest = rest[cut:]
    yield rest
