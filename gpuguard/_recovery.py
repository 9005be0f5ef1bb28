"""The failure path that the guards share: diagnose, consult the mode, remember, go another way, announce."""

from collections.abc import Callable, Hashable
from typing import Any

from gpuguard._core import policy
from gpuguard._core.containment import contained
from gpuguard._core.errors import GuardError, PrecheckFailed
from gpuguard._core.ladder import Detour, Fault
from gpuguard._core.record import Diagnosis
from gpuguard._core.state import BoundedCache, delaying_forks
from gpuguard._diagnosis.runtime import find_cause

Diagnoser = Callable[[Exception], Diagnosis | None]


def recover(
    error: Exception,
    site: policy.Site,
    where: str,
    *steps: Detour,
    diagnose: Diagnoser | None = None,
    memory: tuple[BoundedCache[Any, Fault], Hashable] | None = None,
) -> Any:
    """Return the result of the first step that applies, if the environment is to blame. Otherwise raise `error`.

    `memory` is a cache and this call's key. A guard that finds its key there skips the failing attempt, and calls that
    fault's `work_around` with the same steps.
    """
    try:
        fault = find_fault(error, site, where, diagnose)
        if fault is None:
            raise error
        if memory:
            memory[0].remember(memory[1], fault)
        return fault.work_around(*steps, cause=error)
    finally:
        del error  # its traceback holds this frame, and so the steps' tensors


def find_fault(error: Exception, site: policy.Site, where: str, diagnose: Diagnoser | None = None) -> Fault | None:
    """None where the error must pass unchanged: a user's bug, anything unrecognised, or an inner guard's refusal.

    `diagnose` replaces the catalogue's matching, for a guard that knows more than the error says.
    """
    is_refusal = isinstance(error, GuardError) and not isinstance(error, PrecheckFailed)
    if is_refusal or not policy.is_guarded(site):
        return None
    with contained(site, "diagnosing an error"), delaying_forks():
        if diagnosis := diagnose(error) if diagnose else find_cause(error, site):
            return Fault(diagnosis, site, where, type(error))
    return None
