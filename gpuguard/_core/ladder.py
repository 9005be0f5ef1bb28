"""The ladder: repair, else fall back, else raise. The mode says where it ends."""

import contextlib
import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from . import journal, policy
from .errors import GuardError, PrecheckFailed, guard_error
from .record import Diagnosis
from .render import render

# Set by a guard around library code that launches kernels. It has a fallback for the whole call, so inner ones yield.
has_outer_fallback: ContextVar[bool] = ContextVar("gpuguard_has_outer_fallback", default=False)
_IN_MESSAGE = "_gpuguard_diagnosis_in_message"


class CannotApply(Exception):
    """Raised by a step, before it has written anything, to say why it does not fit this call."""


class Detour(NamedTuple):
    """One way round a fault."""

    remedy: policy.Remedy
    how: str  # what the user is told once it has worked
    run: Callable[[], Any]


@dataclass(frozen=True)
class Fault:
    """A diagnosed failure at one place. It holds no exception, so it can be remembered without keeping tensors alive.

    The mode is consulted each time that a remedy is used, since a scope's mode can differ between calls.
    """

    diagnosis: Diagnosis
    site: str
    where: str
    replaces: type[BaseException] = RuntimeError  # what the user would have caught without the guard
    is_forced: bool = False  # the fallback was asked for by name, so no mode forbids it

    def work_around(self, *steps: Detour, cause: Exception | None = None) -> Any:
        """Return the result of the first step that applies. `cause` is this very call's failure, if it was tried."""
        why = "nothing can stand in for it"
        try:
            for step in steps:
                if step.remedy == "fallback" and has_outer_fallback.get():
                    raise PrecheckFailed(self.diagnosis) from cause
                self.check_allowed(step.remedy, cause, step.how)
                try:
                    result = step.run()
                except CannotApply as reason:
                    why = str(reason) or why
                else:
                    self._record("repaired" if step.remedy == "repair" else "fell-back", step.how)
                    return result
            if cause is None:
                raise self.refusal(why)
            self.give_up(cause, why)
            raise cause
        finally:
            del cause  # its traceback holds this frame, and so the steps' tensors

    def check_allowed(self, remedy: policy.Remedy, cause: BaseException | None = None, how: str = "") -> None:
        """Raise GuardError if the mode forbids the remedy."""
        if self.is_forced or policy.allows(remedy) or not policy.is_on():
            return
        if remedy == "repair":
            raise self.refusal("strict mode changes nothing" + (how and f"; otherwise it would be {how}"), cause)
        raise self.refusal(f"{policy.mode()} mode allows no fallback, which GPUGUARD_MODE=fallback would", cause)

    def record_repair(self, how: str, cause: BaseException | None = None) -> None:
        """Announce a repair that the caller makes itself, or raise GuardError if the mode allows none."""
        self.check_allowed("repair", cause, how)
        self._record("repaired", how)

    def record_fallback(self, how: str, cause: BaseException | None = None) -> journal.Event:
        """Announce a fallback that the caller runs itself, or raise GuardError if the mode allows none."""
        self.check_allowed("fallback", cause)
        return self._record("fell-back", how)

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
        if not policy.allows("fallback") or isinstance(error, GuardError):
            raise self.refusal(why, error)
        action = f"raised the original error: {why}"
        self._record("raised", action)
        add_note(error, render(self.diagnosis, where=self.where, action=action))

    def warn(self, what: str = "") -> None:
        self._record("warned", what)

    def _record(self, action: journal.Action, detail: str) -> journal.Event:
        scope, diagnosis = policy.current_scope(), self.diagnosis
        if action == "repaired" and (fix := getattr(diagnosis.fix, "without_switch", "")):  # the feature works
            diagnosis = replace(diagnosis, fix=fix)
        return journal.record(diagnosis, self.site, action, self.where, detail, scope.name if scope else None)


@functools.lru_cache(maxsize=1024)  # it is asked for on every call
def forced_fault(site: policy.Site, where: str) -> Fault:
    """The stand-in fault of a site for which `policy.is_forced` is true."""
    diagnosis = Diagnosis(
        "forced-fallback",
        "info",
        f"The {site} site was told to use its fallback, whether or not the fast path works.",
        {},
        f"Remove {site} from GPUGUARD_FORCE, unless this is the second run of a guard(retry=True) scope.",
    )
    return Fault(diagnosis, site, where, is_forced=True)


def add_note(error: BaseException, note: str) -> None:
    notes = getattr(error, "__notes__", [])  # Python 3.10 has no add_note
    if note not in notes:
        with contextlib.suppress(AttributeError):  # a frozen dataclass
            error.__notes__ = [*notes, note]  # type: ignore[attr-defined, unused-ignore]


def move_note_into_message(error: BaseException) -> None:
    """For an error that programs catch and print, which shows no notes. Its own text stays in front."""
    error.args = (f"{error}\n{error.__notes__.pop()}",)  # type: ignore[attr-defined, unused-ignore]
    vars(error)[_IN_MESSAGE] = True


def has_diagnosis_in_message(error: BaseException) -> bool:
    return _IN_MESSAGE in vars(error)


def is_diagnosed(error: BaseException) -> bool:
    """Whether an inner guard has already dealt with this error."""
    notes = getattr(error, "__notes__", ())
    has_note = any(str(note).startswith("[gpuguard]") for note in notes)
    return has_note or isinstance(error, GuardError) or has_diagnosis_in_message(error)
