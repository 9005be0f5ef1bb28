"""The two kinds of entry in a family's module: a cause, and a pattern of error text."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from gpuguard._core.record import Severity
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._diagnosis.commands import Advice, Shell

Evidence = Mapping[str, str]
Phrases = tuple[str, ...]
Reader = Callable[[str], tuple[str, ...]]

VOLTA, AMPERE = 70, 80


@dataclass(frozen=True)
class Cause:
    """One code, and all that depends on it."""

    code: str
    summary: str
    explanation: str
    check: str = ""  # completes "This is the cause if", and tells it from others that print the same
    fix: Advice = ()  # for any machine of either system; it follows the system's own
    linux: Advice = ()
    windows: Advice = ()
    severity: Severity = "error"
    lasting: bool = False  # every later compile in this process would fail in the same way
    prechecks: tuple[Literal["torch", "toolchain"], ...] = ()  # the pre-checks that can find it
    confirm: Callable[[MachineInfo, Evidence], bool | None] | None = None  # None: the facts do not say
    exact_fix: Callable[[MachineInfo, Evidence], Advice] | None = None  # for this machine; empty: there is none
    tailored_fix: Callable[[Evidence, Shell], Advice] | None = None  # from the evidence alone; it precedes `fix`
    clues: Callable[[str], Evidence] | None = None  # more evidence, from the folded text that starts at the message
    avoidable: bool = False  # an application's own switch can go round it (see `applications`)
    feature: str = ""  # what that switch turns off, where it is not the package or torch.compile that met the fault
    raised_as: tuple[str, ...] = ()  # built-in exceptions, beside RuntimeError, ImportError and OSError
    symptoms: Phrases = ()  # if it only warned, it is blamed for a later error only where that holds one of these


class Weight(enum.IntEnum):
    FAILURE = 0
    WARNING = 1  # a real fault, though the job went on
    NOTICE = 2  # many healthy jobs print it, so it is no fault, and only keeps later patterns off its words


class ErrorPattern:
    """Messages that point to `codes`, most likely first. Of two patterns that match at one place, the first counts."""

    def __init__(
        self,
        codes: str,
        *messages: str,
        near: Phrases = (),  # one of these must be within the same failure
        unless: Phrases = (),  # none of these may be
        after: Phrases = (),  # one of these must come just before
        about: Phrases = (),  # the path that the message quotes must hold one of these
        raised_in: Phrases = (),  # so must the frame that raised it (see `LogWindow.origin`)
        explained_by: str = "",  # further codes that it can be a mere consequence of
        weight: Weight = Weight.FAILURE,
        needs_facts: bool = False,  # a user's bug can print it too: no fallback unless the machine confirms it
        read: Reader | None = None,  # picks the codes from the text that starts at the match
    ) -> None:
        self.codes = tuple(codes.split())
        self.messages = messages
        self.near, self.unless, self.after, self.about, self.raised_in = near, unless, after, about, raised_in
        self.explained_by = tuple(explained_by.split())
        self.weight, self.needs_facts, self.read = weight, needs_facts, read
