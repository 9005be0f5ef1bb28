"""A fix as data. `_diagnosis/commands.py` spells the steps out for a shell, and `gpuguard fix` carries them out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Install:
    requirements: tuple[str, ...]
    index: str | None = None  # None: the configured one
    upgrade: bool = False
    no_deps: bool = False
    reinstall: bool = False

    @property
    def arguments(self) -> tuple[str, ...]:
        flags = {"--upgrade": self.upgrade, "--no-deps": self.no_deps, "--force-reinstall": self.reinstall}
        index = ("--index-url", self.index) if self.index else ()
        return ("install", *(flag for flag, is_set in flags.items() if is_set), *self.requirements, *index)


@dataclass(frozen=True)
class Uninstall:
    packages: tuple[str, ...]

    @property
    def arguments(self) -> tuple[str, ...]:
        return ("uninstall", "-y", *self.packages)


@dataclass(frozen=True)
class SetVariable:
    name: str
    value: str | None  # None: remove it


@dataclass(frozen=True)
class Run:
    """A command that only the user runs. The program "pip" stands for the environment's own installer."""

    arguments: tuple[str, ...]


@dataclass(frozen=True)
class Manual:
    """Something to do or to decide by hand. The steps beside it may depend on it, so none is carried out."""

    text: str


@dataclass(frozen=True)
class Note:
    """Words that introduce or qualify the steps beside them, and ask for nothing."""

    text: str


@dataclass(frozen=True)
class OneOf:
    """Alternatives, the best first. "Or:" is printed before each later one that does not open with words."""

    options: tuple[tuple[Step, ...], ...]


PackageChange = Install | Uninstall
Step = Install | Uninstall | SetVariable | Run | Manual | Note | OneOf
Steps = Sequence[Step]


def one_of(*options: Steps) -> OneOf:
    return OneOf(tuple(tuple(option) for option in options if option))


class Fix(str):
    """The text of a fix, which keeps its steps. To everything else it is the string that `Diagnosis.fix` promises."""

    steps: tuple[Step, ...]
    is_exact: bool  # the steps were worked out for this environment, and are not the catalogue's general advice
    command: str  # the one that carries them out
    without_switch: str = ""  # the same, less the application's switch that gives up the failing feature

    def __new__(cls, text: str, steps: Steps = (), is_exact: bool = True, command: str = "gpuguard fix") -> Fix:
        fix = super().__new__(cls, text)
        fix.steps, fix.is_exact, fix.command = tuple(steps), is_exact, command
        return fix


def steps_of(fix: str) -> tuple[Step, ...]:
    """Plain text, as from a report file or the public constructor, is one step by hand."""
    return fix.steps if isinstance(fix, Fix) else (Manual(fix),) if fix else ()


def alternatives(steps: Steps) -> list[tuple[Step, ...]]:
    """Each whole way through the steps, the best first. None of them holds a `OneOf`."""
    ways: list[tuple[Step, ...]] = [()]
    for step in steps:
        ends = (
            [end for option in step.options for end in alternatives(option)] if isinstance(step, OneOf) else [(step,)]
        )
        ways = [(*way, *end) for way in ways for end in ends]
    return ways


def package_changes(fix: str) -> tuple[PackageChange, ...]:
    """What `gpuguard fix` can carry out: the best alternative that needs only an installer. Empty: there is none."""
    for way in alternatives(fix.steps) if isinstance(fix, Fix) and fix.is_exact else ():
        changes = tuple(step for step in way if isinstance(step, PackageChange))
        if changes and all(isinstance(step, PackageChange | Note) for step in way):
            return changes
    return ()
