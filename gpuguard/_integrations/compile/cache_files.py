"""Inductor's cache folder, and the files that it reads and writes one at a time.

torch already steps over a damaged pickle in its graph caches, and over a failure to write one.
"""

import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

from gpuguard._core import policy
from gpuguard._core.containment import contained
from gpuguard._core.errors import PrecheckFailed
from gpuguard._core.parameters import Parameter
from gpuguard._core.patches import Patches
from gpuguard._core.record import Diagnosis
from gpuguard._machine.host import has_long_paths, why_unusable
from gpuguard._toolchain import cache_entries, cache_faults, caches
from gpuguard._toolchain.caches import inductor as cache

_T = TypeVar("_T")
_EXTENDED_PATH = "\\\\?\\"
_LONGEST_ENTRY = len(rf"\aotautograd\{'k' * 52}\{'h' * 51}")


def folder() -> str | None:
    """Inductor sets the variable itself as soon as it has chosen a folder."""
    return os.environ.get(cache.variable)


def diagnose_error(error: Exception) -> Diagnosis | None:
    return cache_faults.diagnose_error(error, folder())


def run_with_repairs(step: Callable[[], _T]) -> _T:
    return cache.run_with_repairs(step, diagnose_error)


def patch_folder(module: ModuleType, patches: Patches) -> None:
    """Which module defines `cache_dir` depends on the release. On some, importing Dynamo already calls it."""
    if getattr(getattr(module, "cache_dir", None), "__module__", None) != module.__name__:
        return
    for name, guard in (("cache_dir", _guard_folder), ("default_cache_dir", _name_the_user)):
        if original := getattr(module, name, None):
            guarded = guard(original)
            for importer in [value for key, value in sys.modules.copy().items() if key.startswith("torch._")]:
                if getattr(importer, "__dict__", {}).get(name) is original:
                    patches.set(importer, name, guarded)


def _guard_folder(cache_dir: Any) -> Callable[..., str]:
    def diagnose(error: Exception) -> Diagnosis | None:
        if isinstance(error, (KeyError, ImportError)):  # the user has no name
            return cache_faults.found(cache_faults.UNUSABLE, None, error)
        return diagnose_error(error)

    afresh = getattr(cache_dir, "__wrapped__", cache_dir)  # early releases remember their first answer

    @functools.wraps(cache_dir)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        return cache.run_with_repairs(lambda: (afresh if cache.private else cache_dir)(*args, **kwargs), diagnose)

    if hasattr(cache_dir, "cache_clear"):
        guarded.cache_clear = cache_dir.cache_clear  # type: ignore[attr-defined]
    return guarded


def _name_the_user(default_cache_dir: Callable[..., str]) -> Callable[..., str]:
    """This runs on import, also in each worker and whatever the variable says, so a private folder would not do."""

    @functools.wraps(default_cache_dir)
    def guarded(*args: Any, **kwargs: Any) -> str:
        try:
            return default_cache_dir(*args, **kwargs)
        except (KeyError, ImportError, OSError) as error:
            if getattr(error, "errno", None) or not policy.is_guarded("compile"):
                raise
            name = f"uid_{os.getuid()}" if sys.platform != "win32" else "unknown_user"
            fault = cache.fault(cache_faults.found(cache_faults.UNUSABLE, None, error), error)
            fault.record_repair(f"repaired by calling the user {name}; the compiled code runs", error)
        os.environ["LNAME"] = name  # of the variables that getpass reads, the one that nothing else does
        return default_cache_dir(*args, **kwargs)

    return guarded


def patch_files(codecache: ModuleType, patches: Patches) -> None:
    patch_folder(codecache, patches)
    patches.wrap(codecache, "write_atomic", _replace_old_file)
    patches.wrap(codecache, "write", functools.partial(_guard_write, codecache))
    for name in ("get_local_cache", "update_local_cache"):
        patches.wrap(codecache.CacheBase, name, _guard_timings)


def _replace_old_file(write_atomic: Callable[..., Any]) -> Callable[..., Any]:
    """Up to 2.6 torch renames the new file over the old one, which Windows refuses however long we wait."""

    @functools.wraps(write_atomic)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return write_atomic(*args, **kwargs)
        except FileExistsError as error:
            if error.filename2 is None or not policy.is_guarded("compile"):
                raise
            fault = cache.fault(cache_faults.found(cache_faults.RACE, error.filename2, error.strerror), error)
            fault.record_repair("repaired by replacing the file, as torch does on Linux", error)
            return os.replace(error.filename, error.filename2)

    return guarded


def _guard_write(codecache: ModuleType, write: Callable[..., tuple[str, str]]) -> Callable[..., tuple[str, str]]:
    content, extension = Parameter(write, "content", 0), Parameter(write, "extension", 1)
    folder = Parameter(write, "specified_dir", 4)

    @functools.wraps(write)
    def guarded(*args: Any, **kwargs: Any) -> tuple[str, str]:
        # With a folder or key of the caller's, the file is no cache entry, or is not named after its content.
        if folder.value(args, kwargs) or kwargs.get("key") or len(args) > 5 or not policy.is_guarded("compile"):
            return write(*args, **kwargs)

        def write_and_check() -> tuple[str, str]:
            _foresee(codecache.cache_dir(), is_built=str(extension.value(args, kwargs)).endswith("cpp"))
            written = write(*args, **kwargs)
            if isinstance(source := content.value(args, kwargs), str):
                cache_entries.check_source(written[1], source)
            return written

        return run_with_repairs(write_and_check)

    return guarded


@cache_entries.as_a_check
def _foresee(root: str, *, is_built: bool) -> None:
    """Inductor swallows these failures: it would save no graph, or take the processor for one without vectors."""
    is_deep = len(root) + _LONGEST_ENTRY >= cache_faults.MAX_PATH and not root.startswith(_EXTENDED_PATH)
    if is_deep and not has_long_paths():
        raise PrecheckFailed(
            cache_faults.found(cache_faults.TOO_LONG, root, "it leaves too little room for the entries")
        )
    for path in filter(os.path.exists, (root, os.path.join(root, "locks")) if is_built else ()):
        if problem := why_unusable(path):
            raise PrecheckFailed(cache_faults.found(cache_faults.UNUSABLE, path, problem))


def _guard_timings(access: Callable[..., Any]) -> Callable[..., Any]:
    """max-autotune keeps all its timings in one JSON file."""

    @functools.wraps(access)
    def guarded(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        def attempt() -> Any:
            if cache.is_private:
                self.get_local_cache_path.cache_clear()
                self.local_cache_path = self.get_local_cache_path()  # where early releases keep it
            try:
                return access(self, *args, **kwargs)
            except (ValueError, KeyError) as error:
                if access.__name__ != "get_local_cache" or not policy.is_guarded("compile"):
                    raise
                raise cache_faults.damaged(self.get_local_cache_path(), error) from None

        return run_with_repairs(attempt)

    return guarded


def _local_entry(autotune_cache: Any) -> tuple[Any, str] | None:
    """The store and the path of a kernel's best configuration."""
    with contained("compile", "finding a kernel's best configuration"):
        if autotune_cache.local_cache:
            store, path = autotune_cache.local_cache
            return store, os.fspath(path)
    return None


def patch_best_configs(autotune_cache: ModuleType, patches: Patches) -> None:
    def guard(access: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(access)
        def guarded(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not (_local_entry(self) and policy.is_guarded("compile")):
                return access(self, *args, **kwargs)

            def attempt() -> Any:
                store, path = self.local_cache
                if cache.is_private:
                    path = os.path.join(str(cache.private), *os.path.normpath(path).split(os.sep)[-2:])
                    self.local_cache = store, path
                if access.__name__ == "_read" and os.path.exists(path):
                    cache_entries.check_file(path)
                return access(self, *args, **kwargs)

            return run_with_repairs(attempt)

        return guarded

    for name in ("_read", "save"):
        patches.wrap(autotune_cache.AutotuneCache, name, guard)


def patch_bundles(bundler: ModuleType, patches: Patches) -> None:
    """A hit in the graph cache unpacks the graph's kernels into Triton's cache, without Triton."""
    read_and_emit = bundler.TritonBundler.read_and_emit

    @functools.wraps(read_and_emit)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        def diagnose(error: Exception) -> Diagnosis | None:
            return cache_faults.diagnose_error(error, os.environ.get(caches.triton.variable) or folder())

        return caches.triton.run_with_repairs(lambda: read_and_emit(*args, **kwargs), diagnose)

    patches.set(bundler.TritonBundler, "read_and_emit", staticmethod(guarded))
