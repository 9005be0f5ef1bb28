"""Finding the signs in a text of any size, and sorting causes from their consequences."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from .cleaning import flatten
from .passage import REACH, Passage
from .phrases import LONGEST_MATCH
from .signs import Sign, Weight, device, host, libraries, mistakes, triton

SIGNS = (*mistakes.SIGNS, *triton.SIGNS, *host.SIGNS, *libraries.SIGNS, *device.SIGNS)

_BLOCK = 1 << 18
_MARGIN = 2 * REACH + LONGEST_MATCH  # each block is read with this much of its neighbours


@dataclass(frozen=True)
class Finding:
    """One failure, and the causes that fit it, most likely first."""

    codes: tuple[str, ...]
    sign: Sign
    place: int
    weight: Weight
    evidence: dict[str, str] = field(hash=False)


@dataclass(frozen=True)
class Reading:
    findings: list[Finding]  # the gravest first, then in the log's order, which puts a cause before its wrappers
    shows_mistake: bool


def read(pieces: Iterable[str]) -> Reading:
    """Read a text that comes in pieces of any size."""
    first: dict[tuple[Sign, tuple[str, ...]], Finding] = {}
    for offset, passage, start, end in _passages(pieces):
        for sign, codes, match in _sightings(passage, start, end):
            place = offset + match.start()
            if (sign, codes) not in first or place < first[sign, codes].place:
                evidence = {name: passage.text[slice(*match.span(name))] for name in match.groupdict()}
                first[sign, codes] = Finding(codes, sign, place, sign.weight, evidence)
    shows_mistake = any(not finding.codes for finding in first.values())
    findings = [finding for finding in first.values() if finding.codes]
    if shows_mistake or any(finding.weight < Weight.NOTICE for finding in findings):
        findings = [finding for finding in findings if finding.weight < Weight.NOTICE]
    return Reading(root_causes(findings), shows_mistake)


def root_causes(findings: list[Finding]) -> list[Finding]:
    """Fold each finding that another explains into that one, which inherits its rank and its evidence."""
    kept = sorted(findings, key=_rank)
    for finding in reversed(kept.copy()):
        index = next(
            index for index, other in enumerate(kept) if other.sign is finding.sign and other.codes == finding.codes
        )
        symptom = kept.pop(index)
        for other_index, cause in enumerate(kept):
            if _explains(cause, symptom):
                weight, place = min(_rank(cause), _rank(symptom))
                evidence = {**symptom.evidence, **cause.evidence}
                kept[other_index] = replace(cause, weight=weight, place=place, evidence=evidence)
                break
        else:
            kept.insert(index, symptom)
    return sorted(kept, key=_rank)


def _rank(finding: Finding) -> tuple[Weight, int]:
    return finding.weight, finding.place


def _explains(cause: Finding, symptom: Finding) -> bool:
    if cause.codes[0] in symptom.sign.explained_by:
        return True
    if cause.sign.needs_facts and not symptom.sign.needs_facts:
        return False
    return set(cause.codes) <= set(symptom.codes)


def _sightings(passage: Passage, start: int, end: int) -> Iterator[tuple[Sign, tuple[str, ...], re.Match[str]]]:
    taken = set()
    for sign in SIGNS:
        for match in passage.haystack.find(sign.messages):
            place = match.start()
            if start <= place < end and place not in taken and _fits(sign, passage, place):
                taken.add(place)
                yield sign, sign.read(passage.folded[place : place + 2 * REACH]) if sign.read else sign.codes, match


def _fits(sign: Sign, passage: Passage, place: int) -> bool:
    return (
        (not sign.near or passage.has_near(sign.near, place))
        and (not sign.raised_in or passage.was_raised_in(sign.raised_in, place))
        and not (sign.unless and passage.has_near(sign.unless, place))
        and not passage.is_unrun_source(place)
    )


def _passages(pieces: Iterable[str]) -> Iterator[tuple[int, Passage, int, int]]:
    """Overlapping passages: each with its offset in the flattened text, and the span that is its own."""
    text, offset, start = " ", 0, 0
    for block in _blocks(pieces):
        if flat := flatten(block):
            text += flat + " "
        if len(text) >= _BLOCK // 2:
            end = len(text) - _MARGIN
            yield offset, Passage(text), start, end
            text, offset, start = text[end - _MARGIN :], offset + end - _MARGIN, _MARGIN
    yield offset, Passage(text), start, len(text)


def _blocks(pieces: Iterable[str]) -> Iterator[str]:
    """The text in blocks of bounded size, cut between lines or at least between words."""
    rest = ""
    for piece in pieces:
        for index in range(0, len(piece), _BLOCK):
            rest += piece[index : index + _BLOCK]
            while len(rest) > _BLOCK:
                cut = rest.rfind("\n", _BLOCK // 2, _BLOCK) + 1 or rest.rfind(" ", _BLOCK // 2, _BLOCK) + 1 or _BLOCK
                yield rest[:cut]
                rest = rest[cut:]
    yield rest
