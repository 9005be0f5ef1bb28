"""What a process remembers of its failures, and how that survives threads and forks."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

from . import imports

_K = TypeVar("_K")
_V = TypeVar("_V")

_MAX_FORK_DELAY = 30  # seconds; the forking thread may hold an import lock that the other thread needs

_caches: weakref.WeakValueDictionary[int, BoundedCache[Any, Any]] = weakref.WeakValueDictionary()
_resets: list[Callable[[], object]] = []
_locks: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()


class BoundedCache(dict[_K, _V]):
    """Outcomes that must not be paid for twice. It is a dict, so a hot path reads it without entering a frame."""

    def __init__(self, limit: int = 1024) -> None:
        self._limit = limit
        _caches[id(self)] = self

    def remember(self, key: _K, value: _V) -> _V:
        if len(self) >= self._limit and key not in self:  # keys may hold sizes that never repeat
            self.clear()
        self[key] = value
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return BoundedCache, (self._limit,)  # a copy may reach another machine, so it starts empty


def on_reset(forget: Callable[[], object]) -> None:
    """Have `reset` also clear a memory that is not a BoundedCache."""
    _resets.append(forget)


def reset() -> None:
    """Forget every failure, so that the next call tries the fast path again."""
    for cache in list(_caches.values()):
        cache.clear()
    for forget in _resets:
        forget()


class ForkSafeLock:
    """A reentrant lock that a forked child finds free, whichever thread of its parent held it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        try:  # noqa: SIM105 (every remembered fallback passes here, and `suppress` is three more frames)
            self._lock.release()
        except RuntimeError:  # this thread forked while it held the lock
            pass


_fork_gate = ForkSafeLock()
_busy_threads: list[int] = []


@contextlib.contextmanager
def delaying_forks() -> Iterator[None]:
    """Make other threads' forks wait. For work that takes locks which are not ours: those of imports, and NVML's."""
    thread = threading.get_ident()
    with contextlib.nullcontext() if thread in _busy_threads else _fork_gate:
        _busy_threads.append(thread)
    try:
        yield
    finally:
        _busy_threads.remove(thread)


def _wait_before_fork() -> None:
    _fork_gate.__enter__()
    deadline = time.monotonic() + _MAX_FORK_DELAY
    while _is_another_thread_busy() and time.monotonic() < deadline:
        time.sleep(0.001)


def _is_another_thread_busy() -> bool:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return any(thread in _busy_threads or _is_importing_for_us(frame) for thread, frame in frames.items())


def _is_importing_for_us(frame: FrameType) -> bool:
    """Most of gpuguard loads on first use, and a child would wait for ever for a module that was half imported."""
    while caller := frame.f_back:
        asker = str(caller.f_globals.get("__name__"))
        is_ours = asker.partition(".")[0] == "gpuguard" and asker != "gpuguard._core.imports"
        if is_ours and str(frame.f_globals.get("__name__")).startswith(("importlib", "_frozen_importlib")):
            return True
        frame = caller
    return False


def _free_locks_in_child() -> None:
    _busy_threads[:] = [thread for thread in _busy_threads if thread == threading.get_ident()]
    for lock in _locks:
        lock._lock = threading.RLock()


def _watch_forks(*_: object) -> None:
    if sys.platform != "win32":
        os.register_at_fork(
            before=_wait_before_fork, after_in_parent=_fork_gate.__exit__, after_in_child=_free_locks_in_child
        )


_watch_forks()
# The latest handler runs first. logging's takes a lock, which the thread that ours waits for may need.
imports.after_import("logging", _watch_forks)
