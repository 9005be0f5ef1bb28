"""The settings and scopes that decide how far down the ladder a failure may go."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Literal, NamedTuple, TypeVar, get_args

Mode = Literal["fallback", "repair", "strict", "off"]
Remedy = Literal["repair", "fallback"]
Site = str  # an integration's name
MODES: tuple[Mode, ...] = get_args(Mode)

ALLOWED: dict[Mode, tuple[Remedy, ...]] = {
    "fallback": ("repair", "fallback"),
    "repair": ("repair",),
    "strict": (),
    "off": (),
}

_Choice = TypeVar("_Choice", bound=str)


class Scope(NamedTuple):
    """A region under `gpuguard.guard`. With no mode of its own, it has that of the region around it."""

    name: str
    mode: Mode | None = None
    forced: frozenset[Site] = frozenset()

    def within(self, outer: Scope | None) -> Scope:
        if outer is None:
            return self
        return Scope(self.name, self.mode or outer.mode, self.forced | outer.forced)


class Settings:
    def __init__(self) -> None:  # no dataclass: importing that module would add a third to `import gpuguard`
        self.installed = False
        self.mode: Mode = "fallback"
        self.disabled: frozenset[Site] = frozenset()
        self.forced: frozenset[Site] = frozenset()
        self.provided: frozenset[Site] = frozenset()
        # Off, the executor runs each op as it is written: slowly, but with no reasoning that could be mistaken.
        self.rewrites = True
        self.uncompiled_runs = 0  # the models and retries for which gpuguard has taken torch.compile away
        self.has_scopes = False
        self.scopes_force = False  # has any scope forced a site yet? Until then, hot paths need not look for one


settings = Settings()
active_scope: ContextVar[Scope | None] = ContextVar("gpuguard_scope", default=None)


def unquote(text: str) -> str:
    """cmd's `set NAME="value" && ...` keeps both the quotes and the trailing space."""
    return text.strip().strip("\"'").strip()


def _choose(text: object, valid: Sequence[_Choice], setting: str) -> _Choice:
    for choice in valid:
        if isinstance(text, str) and unquote(text).lower() == choice:
            return choice
    raise ValueError(f"{setting}: {text!r} is not one of {', '.join(valid)}")


def parse_mode(text: str, setting: str = "mode") -> Mode:
    return _choose(text, MODES, setting)


def parse_switch(text: str, setting: str) -> bool:
    return _choose(text, ("on", "1", "off", "0"), setting) in ("on", "1")


def parse_sites(sites: str | Iterable[str], valid: Sequence[Site], setting: str) -> frozenset[Site]:
    names = [name for name in re.split(r"[,;\s]", sites) if unquote(name)] if isinstance(sites, str) else sites
    return frozenset(_choose(name, valid, setting) for name in names)


def current_scope() -> Scope | None:
    """The innermost scope; in a backward pass, the one in which the running node's forward ran."""
    scope = active_scope.get()
    if scope is None and settings.has_scopes and (core := sys.modules.get("torch._C")):
        return getattr(core._current_autograd_node(), "_gpuguard_scope", None)
    return scope


class entered:
    """Make a scope the innermost one for a `with` block. None changes nothing."""

    def __init__(self, scope: Scope | None) -> None:
        self._scope = scope

    def __enter__(self) -> None:
        if self._scope:
            self._token = active_scope.set(self._scope.within(current_scope()))

    def __exit__(self, *_: object) -> None:
        if self._scope:
            active_scope.reset(self._token)


def mode() -> Mode:
    if not settings.installed or settings.mode == "off":
        return "off"
    scope = current_scope()
    return (scope and scope.mode) or settings.mode


def is_on() -> bool:
    return mode() != "off"


def allows(remedy: Remedy, in_mode: Mode | None = None) -> bool:
    """Whether the present mode, or the one given, lets a guard go that way."""
    return remedy in ALLOWED[in_mode or mode()]


def is_guarded(site: Site) -> bool:
    """When this is false, a patch must behave exactly as the code that it wraps."""
    return site not in settings.disabled and mode() != "off"


def is_forced(site: Site) -> bool:
    """Whether the site takes its fallback without trying the fast path."""
    scope = current_scope() if settings.scopes_force else None
    return (site in settings.forced or (scope is not None and site in scope.forced)) and is_guarded(site)
