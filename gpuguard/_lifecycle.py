"""Turning the guard on and off, and changing its settings.

`import gpuguard` only reads the settings and waits. The patching machinery loads with the first guarded library.
"""

import atexit
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

from gpuguard._core import imports, job, policy, report_file
from gpuguard._core.integration import Integration, PatchPoint
from gpuguard._core.policy import settings
from gpuguard._core.process import rank
from gpuguard._integrations import INTEGRATIONS
from gpuguard._startup import inheritance, process_kind

SITES = tuple(dict.fromkeys(integration.site for integration in INTEGRATIONS))
_TRACEBACKS = Integration(
    "traceback",
    "gpuguard._integrations",
    (
        PatchPoint("sys", "tracebacks:patch_hooks"),
        PatchPoint("traceback", "shown_errors:patch_traceback"),
        PatchPoint("logging", "shown_errors:patch_logging"),
        PatchPoint("IPython.core.interactiveshell", "tracebacks:patch_ipython"),
    ),
)
_ALL = (*INTEGRATIONS, _TRACEBACKS)
# Patches on the standard library serve these others, and wait for them too.
LIBRARIES = {point.library for each in _ALL for point in each.patch_points} - sys.stdlib_module_names

is_command = process_kind.is_command()
setting_errors: list[str] = []  # misspelt settings, where the import itself must not raise

_is_patching = False
_early_hooks: list[Callable[[], None]] = []  # each takes one away


def configure(
    *,
    mode: str | None = None,
    disable: str | Iterable[str] | None = None,
    force: str | Iterable[str] | None = None,
    report: str | os.PathLike[str] | None = None,
) -> None:
    """Change this process's settings. Each argument overrides its `GPUGUARD_*` variable; None leaves it as it is."""
    from gpuguard._core import patching

    # Parse everything first, so that a bad value changes nothing.
    new_mode = settings.mode if mode is None else policy.parse_mode(mode)
    disabled = settings.disabled if disable is None else policy.parse_sites(disable, SITES, "disable")
    forced = settings.forced if force is None else policy.parse_sites(force, SITES, "force")
    if report is not None:
        report_file.keep_at(os.fspath(report))
        report_file.write(_take_report)
    settings.mode, settings.disabled, settings.forced = new_mode, disabled, forced
    _apply_patches()
    patching.on_forced(forced)


def install() -> None:
    """Put the patches in place. Importing gpuguard does this; call it only to undo `uninstall`."""
    settings.installed = True
    _apply_patches()


def uninstall() -> None:
    """Remove the patches. What has been compiled or repaired stays as it is."""
    settings.installed = False
    _apply_patches()


def start() -> None:
    is_worker = process_kind.is_inductors_worker()
    if is_worker:
        settings.mode = "off"  # its parent knows the mode and does the talking, and sends a repair when one is needed
    else:
        setting_errors[:] = _read_environment()
    if setting_errors and not is_command:
        _react_to_setting_errors()
    settings.installed = True
    atexit.register(_write_last_report)
    process_kind.dismiss_hook()
    inheritance.lend_dependencies()
    if is_worker:
        _patch_when_needed()
    elif not is_command:
        begin_job()


def begin_job() -> None:
    """A command keeps no report and patches nothing, unless it is to run a script in its own process."""
    job.join()
    setting = report_setting()
    report_file.keep_at(setting, is_taken=inheritance.is_report_taken(setting) and rank() is None)
    _patch_when_needed()


def _patch_when_needed() -> None:
    awaited = {*LIBRARIES, "ctypes"}  # a program without torch loads CUDA's libraries through ctypes
    if settings.provided or not awaited.isdisjoint(sys.modules):
        _apply_patches()
        return
    for library in awaited:
        imports.before_import(library, _begin_patching)
    if settings.mode != "off":
        _early_hooks.append(imports.before_look_up(LIBRARIES, _begin_patching))
        _early_hooks.extend(_EarlyExceptHook(owner).withdraw for owner in (sys, threading))


def report_setting() -> str:
    return policy.unquote(os.environ.get("GPUGUARD_REPORT", ""))


def _take_report() -> dict[str, Any]:
    from gpuguard._core import journal

    return journal.report()


def _write_last_report() -> None:
    report_file.write(_take_report)
    # Importing a module with a namedtuple makes CPython forget an uncaught Ctrl-C, and exit with 1 and not by SIGINT.
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1"):
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")  # this makes it remember again


def _begin_patching() -> None:
    if not _is_patching:
        _apply_patches()


def _apply_patches() -> None:
    global _is_patching
    from gpuguard._core import patching

    while _early_hooks:
        _early_hooks.pop()()
    patching.register(*_ALL)
    for library in () if _is_patching else LIBRARIES:
        imports.after_import(library, functools.partial(_log_moved_targets, library))
    _is_patching = True


def _log_moved_targets(library: str, _: object) -> None:
    import logging

    from gpuguard._core.containment import contained
    from gpuguard._core.journal import logger

    if logger.isEnabledFor(logging.DEBUG):
        from gpuguard._integrations.drift import moved_targets

        with contained("patching", f"looking for moved modules in {library}"):
            for integration in _ALL:
                for text in moved_targets(integration, library):
                    logger.debug("[gpuguard] skipped %s: its target has moved, for %s", integration.site, text)


class _EarlyExceptHook:
    """Holds the place of the hook that explains an uncaught error, until the patching machinery is loaded."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._next: Callable[..., object] = owner.excepthook
        owner.excepthook = self

    def withdraw(self) -> None:
        if self._owner.excepthook is self:
            self._owner.excepthook = self._next

    def __call__(self, *args: object, **kwargs: object) -> object:
        if not _is_patching:
            outermost, self._owner.excepthook = self._owner.excepthook, self._next
            _apply_patches()
            self._next = self._owner.excepthook
            if outermost is not self:  # another library's hook has called us, and must stay in place
                self._owner.excepthook = outermost
        return self._next(*args, **kwargs)


def _read_environment() -> list[str]:
    """Apply the valid settings, and return what is wrong with the others."""
    providable = [each.site for each in INTEGRATIONS if each.provide]
    parsers: dict[tuple[str, str], Callable[[str, str], object]] = {
        ("mode", "GPUGUARD_MODE"): lambda text, name: policy.parse_mode(policy.unquote(text), name),
        ("disabled", "GPUGUARD_DISABLE"): lambda text, name: policy.parse_sites(text, SITES, name),
        ("forced", "GPUGUARD_FORCE"): lambda text, name: policy.parse_sites(text, SITES, name),
        ("provided", "GPUGUARD_PROVIDE"): lambda text, name: policy.parse_sites(text, providable, name),
        ("rewrites", "GPUGUARD_EXECUTOR_REWRITES"): policy.parse_switch,
    }
    wrong = []
    for (setting, variable), parse in parsers.items():
        if policy.unquote(text := os.environ.get(variable, "")):
            try:
                setattr(settings, setting, parse(text, variable))
            except ValueError as error:
                wrong.append(str(error))
    return wrong


def _react_to_setting_errors() -> None:
    if not setting_errors:
        return
    if not process_kind.is_started_by_hook():
        raise ValueError(setting_errors[0])
    from gpuguard._startup import bad_settings

    bad_settings.warn_once(setting_errors)
    bad_settings.fail_explicit_import(setting_errors[0])
