"""Judging an exception at run time, where a false alarm would hide the user's bug behind a fallback."""

from __future__ import annotations

from .._errors import GuardError
from .._machine.gpus import visible_cards
from . import chains, matcher
from .catalogue import describe
from .record import Diagnosis


def classify(error: BaseException, console: str = "") -> Diagnosis | None:
    """The environment failure behind this error; None for the user's own bugs and for anything unrecognised.

    `console` is what the failed step printed. It can name the reason for a failure, but never makes an error into one.
    """
    chain = chains.links(error)
    if any(isinstance(link, MemoryError) or not isinstance(link, Exception) for link in chain):
        return None
    for link in chain:
        if isinstance(link, GuardError):
            return link.diagnosis
    text = chains.as_text(chain)
    reading = matcher.read([text])
    if reading.shows_mistake or all(finding.sign.needs_facts for finding in reading.findings):
        return None
    if console:
        reading = matcher.read([text, "\n", console])
    finding = next(finding for finding in reading.findings if not finding.sign.needs_facts)
    codes = finding.codes
    if all(card.arch >= 80 for card in visible_cards()):
        codes = tuple(code for code in codes if code != "gpu-too-old-for-triton") or codes
    return describe(codes[0], **finding.evidence)
