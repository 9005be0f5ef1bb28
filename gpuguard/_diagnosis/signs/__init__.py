"""What the tools print for each cause, as phrases (see `phrases`)."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass


class Weight(enum.IntEnum):
    FAILURE = 0
    WARNING = 1  # real trouble, though the job went on
    NOTICE = 2  # printed by many healthy jobs, so it counts only in a log that shows nothing else


@dataclass(frozen=True, eq=False)
class Sign:
    """Messages that point to these codes, most likely first. Of two signs that match at one place, the first counts."""

    codes: tuple[str, ...]
    messages: tuple[str, ...]
    near: tuple[str, ...] = ()  # one of these must be close by
    unless: tuple[str, ...] = ()  # none of these may be
    raised_in: tuple[str, ...] = ()  # the innermost frame outside Python's own library must be one of these
    explained_by: tuple[str, ...] = ()  # other causes that it can be a mere consequence of
    weight: Weight = Weight.FAILURE
    needs_facts: bool = False  # a user's bug prints it too, so at run time the machine must confirm it
    read: Callable[[str], tuple[str, ...]] | None = None  # chooses among the codes, given the text from the match on


def sign(
    codes: str,
    *messages: str,
    near: tuple[str, ...] = (),
    unless: tuple[str, ...] = (),
    raised_in: tuple[str, ...] = (),
    explained_by: str = "",
    weight: Weight = Weight.FAILURE,
    needs_facts: bool = False,
    read: Callable[[str], tuple[str, ...]] | None = None,
) -> Sign:
    """Make a Sign from codes that are separated by spaces."""
    explanations = tuple(explained_by.split())
    return Sign(tuple(codes.split()), messages, near, unless, raised_in, explanations, weight, needs_facts, read)
