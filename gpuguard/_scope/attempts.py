"""What a `guard` scope does with an environment failure that no guard inside it could absorb."""

from __future__ import annotations

import inspect
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from gpuguard._core import policy
from gpuguard._core.containment import contained
from gpuguard._core.dynamo import untraced
from gpuguard._core.errors import GuardError
from gpuguard._core.ladder import Fault, is_diagnosed
from gpuguard._core.policy import Scope
from gpuguard._core.state import BoundedCache
from gpuguard._recovery import find_fault

from . import savepoint
from .safe_paths import on_safe_paths

SITE = "scope"


def _fault_behind(error: BaseException) -> Fault | None:
    if isinstance(error, GuardError) and policy.is_on():  # an inner guard has refused; the scope may know a way
        return Fault(error.diagnosis, SITE, "", type(error))
    return find_fault(error, SITE, "") if isinstance(error, Exception) else None


@untraced
def explain(error: BaseException) -> None:
    """For a scope with no remedy: attach the diagnosis, or raise GuardError where the mode promises one."""
    if not is_diagnosed(error) and (fault := _fault_behind(error)):
        fault.give_up(error, "the scope has no fallback")


@dataclass
class Remedy:
    """A decorated function's `fallback=` and `retry=`, and the kinds of input that have needed them."""

    scope: Scope
    function: Callable[..., Any]
    fallback: Callable[..., Any] | None
    retry: bool
    faults: BoundedCache[Hashable, tuple[Fault, bool]] = field(default_factory=BoundedCache)  # true: use the retry
    proven: set[Hashable] = field(default_factory=set)
    running: set[weakref.ref[Attempts]] = field(default_factory=set)


class Attempts:
    """One call's attempts: the function, then the function on safe paths, then the fallback."""

    @untraced
    def __init__(self, remedy: Remedy, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._remedy = remedy
        self._kind: Hashable = None
        self._fault: Fault | None = None
        self._is_retry = False
        self._savepoint = None
        self._thread = threading.get_ident()
        self._is_shared = inspect.iscoroutinefunction(remedy.function)
        if not policy.is_on():
            return
        with contained(SITE, "saving a call's state"):
            self._notice_other_threads()
            values: tuple[Any, ...] = (getattr(remedy.function, "__self__", None), *args, *kwargs.values())
            self._kind = tuple((str(value.dtype), str(value.device)) for value in values if _is_tensor(value))
            self._fault, self._is_retry = remedy.faults.get(self._kind, (None, False))
            if self._has_another_attempt() and not savepoint.is_capturing_a_cuda_graph():
                # A kind of input that has worked once is unlikely to fail, so `fallback=` then copies little.
                is_proven = self._kind in remedy.proven and not remedy.retry
                self._savepoint = savepoint.Savepoint(values, savepoint.LIGHT if is_proven else savepoint.THOROUGH)
        if self._fault:
            self._announce(self._fault, None)

    def _notice_other_threads(self) -> None:
        running = self._remedy.running
        running.add(weakref.ref(self, running.discard))
        for reference in list(running):
            if (other := reference()) and other._thread != self._thread:
                other._is_shared = self._is_shared = True

    def _has_another_attempt(self) -> bool:
        return self._fault is None or (self._is_retry and self._remedy.fallback is not None)

    @untraced
    def target(self) -> Callable[..., Any]:
        """What the next attempt calls."""
        remedy = self._remedy
        if self._is_retry:
            return on_safe_paths(remedy.function, remedy.scope)
        return remedy.fallback if self._fault and remedy.fallback else remedy.function

    @untraced
    def succeeded(self) -> None:
        if self._fault is None:
            self._remedy.proven.add(self._kind)
        else:
            self._remedy.faults.remember(self._kind, (self._fault, self._is_retry))

    @untraced
    def may_go_on(self, error: Exception) -> bool:
        """Prepare the next attempt, if the environment is to blame and one is left."""
        if not self._has_another_attempt():
            explain(error)
            return False
        fault = _fault_behind(error)
        if fault is None or (is_diagnosed(error) and not policy.allows("fallback")):
            return False
        fault.check_allowed("fallback", error)
        self._fault, self._is_retry = fault, self._fault is None and self._remedy.retry
        if why := self._rewind():
            self._remedy.faults.remember(self._kind, (fault, self._is_retry))  # the next call need not fail first
            fault.give_up(error, why)
            return False
        self._announce(fault, error)
        return True

    def _rewind(self) -> str | None:
        """Undo the failed attempt, or say why that cannot be done."""
        with contained(SITE, "restoring a call's state"):
            if self._savepoint:
                why = self._savepoint.why_not_restorable(self._is_shared)
                if why is None:
                    self._savepoint.restore()
                return why
        return "the state from before the call could not be kept"

    def _announce(self, fault: Fault, cause: Exception | None) -> None:
        how = "runs again without compiled or fused kernels" if self._is_retry else "is replaced by its fallback"
        fault.record_fallback(f"the function {how}", cause)


def _is_tensor(value: object) -> bool:
    return hasattr(type(value), "dtype") and hasattr(type(value), "device")
