"""The one ladder that every guard walks: repair, else fall back, else raise. The mode says where it ends."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass

from . import _events, _policy
from ._diagnosis.record import Diagnosis
from ._diagnosis.render import render
from ._errors import GuardError, guard_error


@dataclass(frozen=True)
class Fault:
    """A diagnosed failure at one place. It holds no exception, so it can be remembered without keeping tensors alive.

    Call `repair` or `fall_back` each time the remedy is about to be used: a scope's mode can differ between calls.
    """

    diagnosis: Diagnosis
    site: str
    where: str
    replaces: type[BaseException] = RuntimeError  # what the user would have caught without the guard
    rehearsal: bool = False  # asked for by name, so no mode forbids it

    def repair(self, how: str, cause: BaseException | None = None) -> None:
        """Announce a repair, or raise GuardError if the mode allows none."""
        if _policy.mode() == "strict":
            raise self.refusal(f"strict mode changes nothing; otherwise it would be {how}", cause)
        self._record("repaired", how)

    def fall_back(self, how: str, cause: BaseException | None = None) -> None:
        """Announce a fallback, or raise GuardError if the mode allows none."""
        self.require_fallback(cause)
        self._record("fell-back", how)

    def fell_back(self, how: str) -> None:
        """Announce a fallback that `require_fallback` has allowed, now that it has worked."""
        self._record("fell-back", how)

    def require_fallback(self, cause: BaseException | None = None) -> None:
        """Only raise, for a fallback that can be announced once it has worked."""
        mode = _policy.mode()
        if mode in ("strict", "repair") and not self.rehearsal:
            raise self.refusal(f"{mode} mode allows no fallback, which GPUGUARD_MODE=fallback would", cause)

    def refusal(self, why: str, cause: BaseException | None = None) -> GuardError:
        """Record that the call cannot go on, and return the error to raise."""
        action = f"raised GuardError: {why}"
        self._record("raised", action)
        error = guard_error(self.diagnosis, render(self.diagnosis, where=self.where, action=action), self.replaces)
        error.__cause__ = cause
        return error

    def give_up(self, error: BaseException, why: str = "nothing can stand in for it") -> None:
        """Attach the diagnosis to the original error, which the caller then raises again.

        Strict and repair mode promise a GuardError for every environment failure, so there this raises one.
        """
        if _policy.mode() != "fallback" or isinstance(error, GuardError):
            raise self.refusal(why, error)
        action = f"raised the original error: {why}"
        self._record("raised", action)
        add_note(error, render(self.diagnosis, where=self.where, action=action))

    def warn(self, what: str = "") -> None:
        self._record("warned", what)

    def _record(self, action: _events.Action, detail: str) -> None:
        scope = _policy.current_scope()
        _events.record(self.diagnosis, self.site, action, self.where, detail, scope.name if scope else None)


@functools.lru_cache(maxsize=1024)  # it is asked for on every call
def rehearsal(site: _policy.Site, where: str) -> Fault:
    """The stand-in fault of a site for which `_policy.is_forced` is true."""
    diagnosis = Diagnosis(
        "forced-fallback",
        "info",
        f"The {site} site was told to use its fallback, whether or not the fast path works.",
        {},
        f"Remove {site} from GPUGUARD_FORCE, unless this is the second run of a guard(retry=True) scope.",
    )
    return Fault(diagnosis, site, where, rehearsal=True)


def add_note(error: BaseException, note: str) -> None:
    notes = getattr(error, "__notes__", [])  # Python 3.10 has no add_note
    if note not in notes:
        with contextlib.suppress(AttributeError):  # a frozen dataclass
            error.__notes__ = [*notes, note]  # type: ignore[attr-defined, unused-ignore]


def is_diagnosed(error: BaseException) -> bool:
    """Whether an inner guard has already dealt with this error."""
    notes = getattr(error, "__notes__", ())
    return isinstance(error, GuardError) or any(str(note).startswith("[gpuguard]") for note in notes)
