"""Keeping a change apart from other runs of the command, and from signals."""

import contextlib
import signal
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import filelock

from .output import FixError

INSTALLER_LOCK = "installer.lock"
_INSTALLER_EXIT_SECONDS = 30
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


@contextlib.contextmanager
def exclusively(folder: Path) -> Iterator[None]:
    """The system drops a lock when its process ends, however that ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(folder / "lock", timeout=0))
            with filelock.FileLock(folder / INSTALLER_LOCK, timeout=_INSTALLER_EXIT_SECONDS):
                pass
        except filelock.Timeout:
            raise FixError("Another `gpuguard fix` is at work in this environment. Wait until it has ended.") from None
        yield


def interruptible() -> contextlib.AbstractContextManager[None]:
    """Every signal that would end the command raises KeyboardInterrupt."""
    return _on_signals(_interrupt)


def uninterrupted() -> contextlib.AbstractContextManager[None]:
    return _on_signals(signal.SIG_IGN)


@contextlib.contextmanager
def _on_signals(handler: Any) -> Iterator[None]:
    # One that the caller ignores, as under nohup, stays ignored.
    before = {each: signal.signal(each, handler) for each in _SIGNALS if signal.getsignal(each) != signal.SIG_IGN}
    try:
        yield
    finally:
        for each, previous in before.items():
            signal.signal(each, previous)


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Once: a second Ctrl-C must not cut the way back short."""
    for each in _SIGNALS:
        if signal.getsignal(each) is _interrupt:
            signal.signal(each, lambda *_: None)
    raise KeyboardInterrupt
