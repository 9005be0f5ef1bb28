"""Triton's cache manager: check what it finds, and keep it writing. Only a compile comes here, never a warm launch."""

import contextlib
import copy
import functools
import hashlib
import os
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from gpuguard._core import policy
from gpuguard._core.errors import PrecheckFailed
from gpuguard._core.parameters import Parameter
from gpuguard._core.patches import Patches
from gpuguard._core.record import Diagnosis
from gpuguard._toolchain import cache_entries, cache_faults
from gpuguard._toolchain.caches import triton as cache

_T = TypeVar("_T")
_Group = dict[str, str]  # a kernel's files, by name
_REOPEN = "_gpuguard_reopen"  # only on the managers that we look after: not those for dumps and overrides
_SHORT_NAME = 40

served_modules: ContextVar[list[str] | None] = ContextVar("gpuguard_served_modules", default=None)
rejected_modules: set[str] = set()  # they did not load
_former_folders: set[str] = set()  # the user's caches, whose sound entries still serve after a move


def patch(triton: ModuleType, patches: Patches) -> None:
    if not hasattr(triton, "backends"):
        return
    manager = triton.runtime.cache.FileCacheManager
    patches.wrap(manager, "__init__", _guard_opening)
    patches.wrap(manager, "_make_path", _find_short_names)
    patches.wrap(manager, "put", _guard_put)
    patches.wrap(manager, "get_file", _guard_get_file)
    patches.wrap(manager, "get_group", _guard_get_group)
    patches.wrap(triton.compiler.CompiledKernel, "__init__", _guard_reading)
    if knobs := getattr(triton, "knobs", None):

        def move_knob(folder: str) -> None:
            if "dir" in vars(knobs.cache):  # a value set from Python hides the variable
                knobs.cache.dir = folder

        cache.on_move.append(move_knob)
        patches.on_undo(lambda: cache.on_move.remove(move_knob))


def _root(manager: Any) -> str | None:
    return os.path.dirname(getattr(manager, "cache_dir", None) or "") or None


def _run_with_repairs(manager: Any, step: Callable[[], _T]) -> _T:
    def attempt() -> _T:
        if cache.is_private and (root := _root(manager)) != str(cache.private):
            _former_folders.update([root] if root else [])
            initialise, args, kwargs = getattr(manager, _REOPEN)
            initialise(manager, *args, **kwargs)
        return step()

    return cache.run_with_repairs(attempt, lambda error: cache_faults.diagnose_error(error, _root(manager)))


def _is_ours(manager: Any) -> bool:
    return hasattr(manager, _REOPEN) and policy.is_guarded("triton")


def _guard_opening(initialise: Callable[..., None]) -> Callable[..., None]:
    other_uses = Parameter(initialise, "override", 2), Parameter(initialise, "dump", 3)

    @functools.wraps(initialise)
    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        if any(use.value((self, *args), kwargs) for use in other_uses):
            return initialise(self, *args, **kwargs)

        def diagnose(error: Exception) -> Diagnosis | None:
            if isinstance(error, RuntimeError):  # there is no home folder, or the variable is empty
                return cache_faults.found(cache_faults.UNUSABLE, None, error)
            _former_folders.update(filter(None, [_root(self)]))
            return cache_faults.diagnose_error(error, _root(self))

        cache.run_with_repairs(lambda: initialise(self, *args, **kwargs), diagnose)
        return setattr(self, _REOPEN, (initialise, args, kwargs))

    return __init__


def short_name(name: str) -> str:
    """Triton reads a file's kind from its suffix, and the rest of its name only from the group file."""
    if len(name) <= _SHORT_NAME:
        return name
    ending = f"-{hashlib.sha256(name.encode()).hexdigest()[:8]}{Path(name).suffix}"
    return name[: _SHORT_NAME - len(ending)] + ending


def _find_short_names(make_path: Callable[..., str]) -> Callable[..., str]:
    name = Parameter(make_path, "filename", 1)

    @functools.wraps(make_path)
    def _make_path(*args: Any, **kwargs: Any) -> str:
        if len(filename := name.value(args, kwargs) or "") > _SHORT_NAME:
            shortened: str = name.call_with(make_path, args, kwargs, short_name(filename))
            if os.path.exists(shortened):
                return shortened
        return make_path(*args, **kwargs)

    return _make_path


def _guard_put(put: Callable[..., str]) -> Callable[..., str]:
    name = Parameter(put, "filename", 2)

    @functools.wraps(put)
    def guarded(*args: Any, **kwargs: Any) -> str:
        def write() -> Any:
            filename = name.value(args, kwargs)
            try:
                return put(*args, **kwargs)
            except OSError as error:
                if not cache_faults.is_too_long(error) or short_name(filename) == filename:
                    raise
                fault = cache.fault(cache_faults.found(cache_faults.TOO_LONG, error.filename, error.strerror), error)
                fault.record_repair("repaired by shortening the names of cache files; the compiled kernel runs", error)
            return name.call_with(put, args, kwargs, short_name(filename))

        return _run_with_repairs(args[0], write) if _is_ours(args[0]) else put(*args, **kwargs)

    return guarded


def _previous_managers(manager: Any) -> list[Any]:
    managers = []
    for folder in tuple(_former_folders) if cache.is_private else ():
        managers.append(former := copy.copy(manager))
        former.cache_dir = os.path.join(folder, manager.key)
    return managers


def _guard_get_file(get_file: Callable[..., str | None]) -> Callable[..., str | None]:
    @functools.wraps(get_file)
    def guarded(self: Any, /, *args: Any, **kwargs: Any) -> str | None:
        if not _is_ours(self):
            return get_file(self, *args, **kwargs)
        path = _run_with_repairs(self, lambda: _find_file(self, lambda manager: get_file(manager, *args, **kwargs)))
        if path and (served := served_modules.get()) is not None:
            served.append(path)
        return path

    return guarded


def _find_file(manager: Any, look_in: Callable[[Any], str | None]) -> str | None:
    if path := look_in(manager):
        cache_entries.check_file(path)
        return path
    for former in _previous_managers(manager):
        with contextlib.suppress(OSError, PrecheckFailed):
            if (path := look_in(former)) and path not in rejected_modules:
                cache_entries.check_file(path)
                return path
    return None


def _guard_get_group(get_group: Callable[..., _Group | None]) -> Callable[..., _Group | None]:
    name = Parameter(get_group, "filename", 1)

    @functools.wraps(get_group)
    def guarded(self: Any, /, *args: Any, **kwargs: Any) -> _Group | None:
        if not _is_ours(self):
            return get_group(self, *args, **kwargs)
        filename = name.value((self, *args), kwargs)

        def find(manager: Any) -> _Group | None:
            return _checked_group(manager, filename, lambda: get_group(manager, *args, **kwargs))

        return _run_with_repairs(self, lambda: find(self)) or _adopt_group(self, filename, find)

    return guarded


def _checked_group(manager: Any, filename: str, read: Callable[[], _Group | None]) -> _Group | None:
    index = manager._make_path(f"__grp__{filename}")
    try:
        files = read()
        cache_entries.check_kernel(files or {})
    except (ValueError, AttributeError, TypeError) as error:  # the index is not JSON, or is of another shape
        raise cache_faults.damaged(index, error) from None
    except PrecheckFailed as error:
        if not cache_faults.is_inside(index, cache.private):
            raise
        raise cache_faults.damaged(index, error.diagnosis.evidence["problem"]) from None  # forget the whole entry
    return files


def _adopt_group(manager: Any, filename: str, find: Callable[[Any], _Group | None]) -> _Group | None:
    """A former cache's entry is copied, since Inductor looks for a kernel's files in the cache that is in use."""
    for former in _previous_managers(manager):
        try:
            contents = {name: Path(path).read_bytes() for name, path in (find(former) or {}).items()}
        except (OSError, PrecheckFailed):
            continue
        if filename in contents:
            copies = {name: manager.put(content, name) for name, content in contents.items()}
            manager.put_group(filename, copies)
            return copies
    return None


def _guard_reading(initialise: Callable[..., None]) -> Callable[..., None]:
    """On NFS, a rank that replaces a file takes it from under those that are reading it."""

    def diagnose(error: Exception) -> Diagnosis | None:
        diagnosis = cache_faults.diagnose_error(
            error, os.path.dirname(getattr(error, "filename", None) or "") or os.curdir
        )
        return diagnosis if diagnosis and diagnosis.code == cache_faults.RACE else None

    @functools.wraps(initialise)
    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        cache.run_with_repairs(lambda: initialise(self, *args, **kwargs), diagnose, can_move=False)

    return __init__
