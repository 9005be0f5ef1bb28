"""Plans: the segments that a launch ran, kept so that the next launch like it need not be traced.

Where a kernel branches on its data, a plan is a tree. A launch follows it as far as it matches. From there it is traced
again from the start, with the answers that it has had so far, and only the new segments are run. A batch that has
waited for another goes on in the same way.
"""

import math
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from gpuguard._core.state import ForkSafeLock

from .steps import ALLOCATING, Options, Segment

CACHE_BYTES = 64 << 20
_STEP_BYTES = 500


class Paused(Exception):
    """The batch waits for another. Its cursor can go on from here."""

    def __init__(self, is_stuck: bool) -> None:
        self.is_stuck = is_stuck


class TooLarge(Exception):
    """The batch would need large temporaries, and none of it has run."""


@dataclass(eq=False)
class Batch:
    """Programs that run together."""

    programs: torch.Tensor  # their positions in the flattened grid
    branches: dict[tuple[int, ...], Segment] = field(default_factory=dict)


@dataclass(eq=False)
class Recording:
    batches: list[Batch] = field(default_factory=list)
    size: int = 0  # in bytes, roughly
    straight: list[Segment] = field(default_factory=list)  # each batch's only segment, if none has more
    replays: int = 0  # of those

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
        self.plans: dict[Hashable, Recording] = {}
        self._size = 0
        self._lock = ForkSafeLock()

    def charge(self, size: int) -> None:
        with self._lock:
            self._size += size
            if self._size > CACHE_BYTES:
                self.plans, self._size = {}, 0


_cache = _Cache()


def find(key: Hashable) -> Recording | None:
    return _cache.plans.get(key)


def keep(key: Hashable, plan: Recording, is_straight: bool) -> None:
    if plan.size <= CACHE_BYTES:
        segments = [batch.branches[()] for batch in plan.batches]
        if is_straight and all(segment.live is None for segment in segments):
            plan.straight = segments
        _cache.plans[key] = plan


def clear() -> None:
    _cache.plans.clear()


class Cursor:
    """How far one launch has got with one batch."""

    def __init__(
        self,
        plan: Recording,
        batch: Batch,
        inputs: list[Any],
        options: Options,
        max_elements: int | None,
        can_pause: bool,
    ) -> None:
        self.batch = batch
        self.options = options
        self.input_count = len(inputs)
        self.has_run = False
        self.was_too_large = False
        self.waits_at = ""
        self._plan = plan
        self._max_elements = max_elements
        self._can_pause = can_pause
        self._registers = dict(enumerate(inputs))
        self._branches = batch.branches
        self._answer: tuple[int, ...] = ()
        self._history: list[tuple[int, ...]] = []  # the answers that a new trace must be given again
        self._replayed: deque[tuple[int, ...]] = deque()

    def replay(self) -> bool:
        """Run the segments that the plan has for this data. Return whether they reached the kernel's end."""
        while segment := self._branches.get(self._answer):
            self._run(segment, remembers=True)
            if segment.live is None:
                return True
        self._replayed = deque(self._history)
        return False

    def advance(self, make_segment: Callable[[], Segment]) -> tuple[int, ...]:
        """Run a trace's next segment, unless it has run already, and return the value that it watches."""
        if self._replayed:
            return self._replayed.popleft()
        segment = make_segment()
        if self._max_elements and _largest_temporary(segment) > self._max_elements:
            self.was_too_large = True
            if not self.has_run:
                raise TooLarge
        size = _STEP_BYTES * (len(segment.calls) + len(segment.constants) + 1) + 8 * len(self._answer)
        if self._plan.reserve(size + sum(constant.nbytes for constant in segment.constants.values())):
            self._branches[self._answer] = segment
        self._run(segment, self._can_pause)
        return self._answer

    def _run(self, segment: Segment, remembers: bool) -> None:
        self.has_run = True
        self._answer, self._branches = segment.run(self._registers), segment.branches
        if remembers:
            self._history.append(self._answer)
        if segment.pause:
            self.waits_at = segment.pause.where
            raise Paused(segment.pause.is_stuck)


def _largest_temporary(segment: Segment) -> int:
    return max((math.prod(step.shape) for step, _ in segment.calls if step.kind in ALLOCATING), default=0)
