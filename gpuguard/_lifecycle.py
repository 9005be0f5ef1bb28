"""Turning the guard on and off, and changing its settings."""

from __future__ import annotations

import atexit
import os
from collections.abc import Iterable

from . import _events, _guards, _policy, _report_file
from ._policy import settings


def configure(
    *,
    mode: str | None = None,
    disable: str | Iterable[str] | None = None,
    force: str | Iterable[str] | None = None,
    report: str | os.PathLike[str] | None = None,
) -> None:
    """Change this process's settings. Each argument overrides its `GPUGUARD_*` variable; None leaves it as it is."""
    # Parse everything first, so that a bad value changes nothing.
    new_mode = settings.mode if mode is None else _policy.parse_mode(mode)
    disabled = settings.disabled if disable is None else _policy.parse_sites(disable, "disable")
    forced = settings.forced if force is None else _policy.parse_sites(force, "force")
    if report is not None:
        _report_file.keep_at(os.fspath(report))
        _report_file.write(_events.report)
    settings.mode, settings.disabled, settings.forced = new_mode, disabled, forced
    _apply()
    _guards.prepare_rehearsal(forced)


def install() -> None:
    """Put the patches in place. Importing gpuguard does this; call it only to undo `uninstall`."""
    settings.installed = True
    _apply()


def uninstall() -> None:
    """Remove the patches. What has been compiled or repaired stays as it is."""
    settings.installed = False
    _apply()


def start() -> None:
    _policy.read_environment()
    _report_file.keep_at(_policy.unquote(os.environ.get("GPUGUARD_REPORT", "")))
    atexit.register(_report_file.write, _events.report)
    install()


def follow_scopes_into_backward() -> None:
    """That patch costs a little on each autograd.Function, so it waits for the first scope."""
    settings.has_scopes = True
    _apply()


def _apply() -> None:
    unused = () if settings.has_scopes else ("scope",)
    _guards.apply(on=settings.installed and settings.mode != "off", disabled=frozenset((*settings.disabled, *unused)))
