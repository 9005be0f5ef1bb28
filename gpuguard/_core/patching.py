"""Keeping the integrations' patches in line with the settings, now and as libraries are imported."""

import functools
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

from . import imports
from .containment import contained
from .integration import Integration, PatchPoint
from .journal import logger
from .patches import Patches
from .policy import settings
from .state import ForkSafeLock


class _Entry(NamedTuple):
    integration: Integration
    point: PatchPoint

    @property
    def site(self) -> str:
        return self.point.site or self.integration.site

    def __str__(self) -> str:
        return f"{self.site}: {self.point.function} on {self.point.target}"


_lock = ForkSafeLock()
_integrations: list[Integration] = []
_wanted: set[_Entry] = set()
_awaited: set[_Entry] = set()
_applied: dict[_Entry, Patches] = {}


def register(*integrations: Integration) -> None:
    with _lock:
        _integrations.extend(new for new in integrations if new not in _integrations)
    apply()


def apply() -> None:
    with _lock:
        entries = list(_entries())
        skipped = {entry: reason for entry in entries if (reason := _why_skipped(entry.site))}
        _wanted.clear()
        _wanted.update(entry for entry in entries if entry not in skipped)
        for entry in reversed([entry for entry in _applied if entry not in _wanted]):
            _applied.pop(entry).undo()
        new = [entry for entry in entries if entry in _wanted and entry not in _awaited and entry not in _applied]
        _awaited.update(new)
    for site, reason in {entry.site: reason for entry, reason in skipped.items()}.items():
        logger.debug("[gpuguard] skipped %s: %s", site, reason)
    # Outside the lock: a hook imports modules, and another thread's import may be waiting for the lock.
    for entry in new:
        if entry.point.when == "failure":
            imports.on_import_error(entry.point.target, functools.partial(_rescue, entry))
        else:
            watch = imports.after_import if entry.point.when == "after" else imports.before_import
            watch(entry.point.target, functools.partial(_patch, entry))


def on_forced(sites: frozenset[str]) -> None:
    """Tell the guards that stay away on a healthy machine that they have become forced."""
    for integration in {entry.integration for entry in list(_applied)}:
        if integration.site in sites and integration.on_forced:
            with contained(integration.site, "forcing the fallback"):
                integration.load(integration.on_forced)()


def _entries() -> Iterator[_Entry]:
    for integration in _integrations:
        if integration.provide and integration.site in settings.provided:
            yield _Entry(integration, PatchPoint("sys", integration.provide))
        yield from (_Entry(integration, point) for point in integration.patch_points)


def _why_skipped(site: str) -> str | None:
    if not settings.installed:
        return "gpuguard is uninstalled"
    if settings.mode == "off":
        return "the mode is off"
    return "it is disabled" if site in settings.disabled else None


def _patch(entry: _Entry, *target: ModuleType) -> None:
    with _lock:
        _awaited.discard(entry)
        if entry not in _wanted or entry in _applied:
            return
        patches = _applied[entry] = Patches()
    with contained(entry.site, f"patching {entry.point.target}"):
        try:
            is_provider = entry.point.function == entry.integration.provide
            entry.integration.load(entry.point.function)(*(() if is_provider else target), patches)
        except Exception:
            patches.undo()  # half a guard is worse than none
            raise
        logger.debug("[gpuguard] %s %s: %s", "patched" if patches else "skipped", entry, patches)


def _rescue(entry: _Entry, failure: imports.FailedImport) -> ModuleType | None:
    with _lock:
        if entry not in _wanted:
            return None
        patches = _applied.setdefault(entry, Patches())
    with contained(entry.site, f"rescuing the import of {failure.name}"):
        module: ModuleType | None = entry.integration.load(entry.point.function)(failure, patches)
        logger.debug("[gpuguard] %s %s: %r", "rescued" if module else "did not rescue", entry, failure.error)
        return module
    return None
