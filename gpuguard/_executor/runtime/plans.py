"""Plans: the segments that a launch ran, kept so that the next launch like it need not be traced.

Where a kernel branches on its data, a plan is a tree. A launch follows it as far as it matches. From there it is traced
again from the start, with the answers that it has had so far, and only the new segments are run.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from .schedule import Segment

CACHE_BYTES = 64 << 20
_STEP_BYTES = 500


@dataclass(eq=False)
class Batch:
    """Programs that run together."""

    programs: torch.Tensor  # their positions in the flattened grid
    branches: dict[tuple[int, ...], Segment] = field(default_factory=dict)


@dataclass(eq=False)
class Plan:
    batches: list[Batch] = field(default_factory=list)
    size: int = 0  # in bytes, roughly

    def add(self, batch: Batch) -> None:
        if self.reserve(batch.programs.nbytes):
            self.batches.append(batch)

    def reserve(self, size: int) -> bool:
        """Account for more content. A plan that has outgrown the cache is not kept, and need remember nothing."""
        self.size += size
        _cache.charge(size)
        return self.size <= CACHE_BYTES


class _Cache:
    """Starts afresh when it is full: a working set comes back at the price of one trace each."""

    def __init__(self) -> None:
        self.plans: dict[Hashable, Plan] = {}
        self._size = 0
        self._lock = threading.Lock()

    def charge(self, size: int) -> None:
        with self._lock:
            self._size += size
            if self._size > CACHE_BYTES:
                self.plans, self._size = {}, 0


_cache = _Cache()


def find(key: Hashable) -> Plan | None:
    return _cache.plans.get(key)


def keep(key: Hashable, plan: Plan) -> None:
    if plan.size <= CACHE_BYTES:
        _cache.plans[key] = plan


def clear() -> None:
    _cache.plans.clear()


class Cursor:
    """How far one launch has got with one batch."""

    def __init__(self, plan: Plan, batch: Batch, inputs: list[Any], device: torch.device) -> None:
        self.device = device
        self.has_run = False
        self._plan = plan
        self._registers = dict(enumerate(inputs))
        self._branches = batch.branches
        self._answer: tuple[int, ...] = ()
        self._replayed: deque[tuple[int, ...]] = deque()

    def replay(self) -> bool:
        """Run the segments that the plan has for this data. Return whether they reached the kernel's end."""
        while segment := self._branches.get(self._answer):
            self._replayed.append(self._run(segment))
            if segment.live is None:
                return True
        return False

    def advance(self, make_segment: Callable[[], Segment]) -> tuple[int, ...]:
        """Run a trace's next segment, unless `replay` has, and return the value of its probe."""
        if self._replayed:
            return self._replayed.popleft()
        segment = make_segment()
        size = _STEP_BYTES * (len(segment.calls) + len(segment.constants) + 1) + 8 * len(self._answer)
        if self._plan.reserve(size + sum(constant.nbytes for constant in segment.constants.values())):
            self._branches[self._answer] = segment
        return self._run(segment)

    def _run(self, segment: Segment) -> tuple[int, ...]:
        self.has_run = True
        self._answer, self._branches = segment.run(self._registers), segment.branches
        return self._answer
