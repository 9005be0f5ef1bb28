"""Repairing a compiler cache: wait out a race, or go on in a private folder. The user's own is left as it is."""

import os
import random
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from gpuguard._core import policy
from gpuguard._core.containment import contained
from gpuguard._core.errors import GuardError, PrecheckFailed
from gpuguard._core.ladder import Fault
from gpuguard._core.record import Diagnosis
from gpuguard._core.state import ForkSafeLock
from gpuguard._recovery import Diagnoser

from .cache_faults import CORRUPT, RACE, TOO_LONG, is_inside
from .private_cache import folder_for_this_process, private_roots, trim

_T = TypeVar("_T")

_PAUSES = (0.05, 0.2, 0.8)  # seconds, each stretched at random so that ranks fall out of step
_MAX_REMEDIES = len(_PAUSES) + 4


@dataclass
class Cache:
    """A cache is moved through its variable, which Inductor hands to its workers, and child processes inherit."""

    name: str
    variable: str
    site: policy.Site
    on_move: list[Callable[[str], object]] = field(default_factory=list)
    private: Path | None = None  # where it was last moved to
    _failed_roots: set[Path] = field(default_factory=set)
    _lock: ForkSafeLock = field(default_factory=ForkSafeLock)

    @property
    def is_private(self) -> bool:
        return self.private is not None and os.environ.get(self.variable) == str(self.private)

    def fault(self, diagnosis: Diagnosis, error: Exception) -> Fault:
        replaces = RuntimeError if isinstance(error, PrecheckFailed) else type(error)
        return Fault(diagnosis, self.site, f"{self.name}'s cache", replaces)

    def run_with_repairs(self, step: Callable[[], _T], diagnose: Diagnoser, *, can_move: bool = True) -> _T:
        """Run a step that is safe to repeat, until it works or no remedy is left. Only what worked is announced."""
        remedies: list[tuple[Fault, str]] = []
        while True:
            try:
                result = step()
                break
            except Exception as error:
                if not (remedy := self._answer(error, diagnose, remedies, can_move)):
                    raise
                remedies.append(remedy)
        for fault, how in {fault.diagnosis.code: (fault, how) for fault, how in remedies}.values():
            fault.record_repair(how)
        return result

    def _answer(
        self, error: Exception, diagnose: Diagnoser, earlier: list[tuple[Fault, str]], can_move: bool
    ) -> tuple[Fault, str] | None:
        is_refusal = isinstance(error, GuardError) and not isinstance(error, PrecheckFailed)
        if is_refusal or len(earlier) >= _MAX_REMEDIES or not policy.is_guarded(self.site):
            return None
        with contained(self.site, f"repairing {self.name}'s cache"):
            if (diagnosis := diagnose(error)) is None:
                return None
            fault = self.fault(diagnosis, error)
            fault.check_allowed("repair", error, "repaired with a private cache")
            races = sum(tried.diagnosis.code == RACE for tried, _ in earlier)
            if diagnosis.code == RACE and races < len(_PAUSES):
                time.sleep(_PAUSES[races] * random.SystemRandom().uniform(1, 2))
                return fault, "repaired by trying again"
            with self._lock:
                if can_move and self._leave(diagnosis):
                    return fault, f"repaired by using the private cache {self.private}; the compiled code runs"
        return None

    def _leave(self, diagnosis: Diagnosis) -> bool:
        """Get away from the faulty file or folder. False: there is nowhere to go."""
        path = diagnosis.evidence.get("path")
        if self.is_private and diagnosis.code != RACE:
            if path and not is_inside(path, self.private):
                return True  # the step began before the move
            if path and diagnosis.code == CORRUPT:
                Path(path).unlink(missing_ok=True)  # this one is ours
                return True
            self._failed_roots.update(self.private.parents if self.private else ())
        roots = (root for root in private_roots() if root not in self._failed_roots)
        if (root := next(roots, None)) is None:
            return False
        trim(root)
        if diagnosis.code == RACE:
            root = folder_for_this_process(root)
        folder = root / f"{self.name.lower()}{sys.version_info.major}{sys.version_info.minor}"
        if diagnosis.code == TOO_LONG and len(str(folder)) >= len(path or ""):
            return False
        self.private = folder
        os.environ[self.variable] = str(folder)
        for notify in self.on_move:
            notify(str(folder))
        return True


triton = Cache("Triton", "TRITON_CACHE_DIR", "triton")
inductor = Cache("Inductor", "TORCHINDUCTOR_CACHE_DIR", "compile")
