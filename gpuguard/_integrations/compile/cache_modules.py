"""Loading the module that Inductor generates for a graph, which builds and loads all of the graph's kernels.

Nothing of the graph has run by then, so the load can be repeated. A worker process runs without the guard: where one
meets a fault that we can repair, the load is repeated in this process. If the fault would recur, later tasks carry the
guard with them.
"""

import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from gpuguard._core import policy
from gpuguard._core.containment import contained
from gpuguard._core.errors import PrecheckFailed
from gpuguard._core.ladder import Fault
from gpuguard._core.parameters import Parameter
from gpuguard._core.patches import Patches
from gpuguard._core.record import Diagnosis
from gpuguard._diagnosis.runtime import find_cause
from gpuguard._toolchain import cache_entries, cache_faults, caches

from . import cache_files
from .inductor_kernels import send_guard_to_workers

_IMPORTED_AT = time.time()
# A cache that has moved needs no more: Inductor hands its variable to the workers with each task.
_MET_BY_EVERY_WORKER = (cache_faults.TOO_LONG, "libcuda-not-found", "host-compile-failed")
_MENDED_BY_TRITONS_GUARD = {*cache_faults.CODES, *_MET_BY_EVERY_WORKER}

_is_loading: ContextVar[bool] = ContextVar("gpuguard_loading_module", default=False)
_workers_need_the_guard = threading.Event()


class _DamagedKernel(PrecheckFailed):
    """A cubin that a worker or the graph cache hands over, and that Triton's guard has therefore not seen."""


def patch(codecache: ModuleType, patches: Patches) -> None:
    patches.wrap(codecache.PyCodeCache, "load_by_key_path", functools.partial(_guard_module, codecache))
    patches.wrap(codecache.CppCodeCache, "_load_library", _guard_library)


def patch_graphs(output_code: ModuleType, patches: Patches) -> None:
    """A hit in the graph cache loads whichever file has the module's name."""

    def guard(revive: Callable[..., str]) -> Callable[..., str]:
        @functools.wraps(revive)
        def after_deserialization(self: Any, /, *args: Any, **kwargs: Any) -> str:
            with contained("compile", "checking a graph's file"):
                _check_module_file(self.cache_key, self.source_code)
            return revive(self, *args, **kwargs)

        return after_deserialization

    if hasattr(output_code.CompiledFxGraph, "after_deserialization"):
        patches.wrap(output_code.CompiledFxGraph, "after_deserialization", guard)


def patch_workers(async_compile: ModuleType, patches: Patches) -> None:
    """A kernel's file that is cut off at a line's end still compiles, to a kernel that stores nothing."""

    def guard(compile_kernel: Callable[..., Any]) -> Callable[..., Any]:
        source_code = Parameter(compile_kernel, "source_code", 2)

        @functools.wraps(compile_kernel)
        def triton(*args: Any, **kwargs: Any) -> Any:
            with contained("compile", "checking a kernel's file"):
                source = source_code.value(args, kwargs)
                _check_module_file(sys.modules["torch._inductor.codecache"].get_hash(source.strip()), source)
                if _workers_need_the_guard.is_set():
                    send_guard_to_workers(async_compile, patches)
            return compile_kernel(*args, **kwargs)

        return triton

    patches.wrap(async_compile.AsyncCompile, "triton", guard)


def patch_kernels(heuristics: ModuleType, patches: Patches) -> None:
    def guard(load_kernel: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(load_kernel)
        def precompile(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if _is_loading.get() and policy.is_guarded("triton"):
                with contained("triton", "checking a kernel's cubin"):
                    for result in getattr(self, "compile_results", ()) if self.device_props.type == "cuda" else ():
                        _check_cubin(result.kernel)
            return load_kernel(self, *args, **kwargs)

        return precompile

    patches.wrap(heuristics.CachingAutotuner, "precompile", guard)


def _check_cubin(kernel: Any) -> None:
    try:
        if (path := getattr(kernel, "cubin_path", None)) and os.path.exists(path):  # for the static launcher
            cache_entries.check_file(path)
        elif (code := getattr(kernel, "cubin_raw", None)) is not None:  # a worker sends the code without its path
            cache_entries.check_code(kernel.name, code)
        elif "cubin" in getattr(kernel, "asm", ()):
            cache_entries.check_code(kernel.name, kernel.asm["cubin"])
    except PrecheckFailed as error:
        raise _DamagedKernel(error.diagnosis) from None


def _check_module_file(key: str, source: str) -> None:
    if policy.is_guarded("compile"):
        get_path = sys.modules["torch._inductor.codecache"].get_path
        cache_files.run_with_repairs(lambda: cache_entries.check_source(get_path(key, "py")[2], source))


def _guard_library(method: Any) -> Any:
    load = method.__func__
    library = Parameter(load, "path", isinstance(method, classmethod))  # early releases have a static method

    @functools.wraps(load)
    def _load_library(*args: Any, **kwargs: Any) -> Any:
        if not (_is_loading.get() and policy.is_guarded("compile")):
            return load(*args, **kwargs)
        path = library.value(args, kwargs)
        cache_entries.check_file(path)
        try:
            return load(*args, **kwargs)
        except (ImportError, OSError) as error:
            if diagnosis := cache_faults.diagnose_text(error, path):
                raise PrecheckFailed(diagnosis) from error
            if os.path.getmtime(path) < _IMPORTED_AT:  # a fresh build is not stale
                raise cache_faults.damaged(path, error) from error
            raise

    return type(method)(_load_library)


def _guard_module(codecache: ModuleType, method: Any) -> Any:
    load = method.__func__

    @functools.wraps(load)
    def load_by_key_path(*args: Any, **kwargs: Any) -> Any:
        if _is_loading.get() or not policy.is_guarded("compile"):  # a kernel's module, inside the graph's
            return load(*args, **kwargs)
        is_first = True

        def attempt() -> Any:
            nonlocal is_first
            if not is_first:
                _forget_kernels(codecache)
            is_first = False
            return _load_here_if_workers_fail(lambda: load(*args, **kwargs), codecache)

        token = _is_loading.set(True)
        try:
            return caches.inductor.run_with_repairs(attempt, _diagnose_load)
        finally:
            _is_loading.reset(token)

    return type(method)(load_by_key_path)


def _diagnose_load(error: Exception) -> Diagnosis | None:
    folder = cache_files.folder()
    if type(error).__name__ == "CppCompileError":
        return cache_faults.diagnose_text(error, folder)
    diagnosis = cache_files.diagnose_error(error)
    path = diagnosis.evidence.get("path") if diagnosis else None
    is_tritons = cache_faults.is_inside(path, os.environ.get(caches.triton.variable))
    return diagnosis if cache_faults.is_inside(path, folder) and not is_tritons else None


def _load_here_if_workers_fail(load: Callable[[], Any], codecache: ModuleType) -> Any:
    try:
        return load()
    except Exception as error:
        diagnosis = _what_a_worker_met(error)
        if diagnosis is None:
            raise
    _forget_kernels(codecache)
    with sys.modules["torch._inductor.config"].patch(compile_threads=1):
        module = load()
    if diagnosis.code in _MET_BY_EVERY_WORKER:  # only now: strict mode has raised, and its workers repair nothing
        _workers_need_the_guard.set()
    if diagnosis.code == cache_faults.RACE:  # it has passed, so no other guard has seen it
        Fault(diagnosis, "triton", "one of Inductor's workers").record_repair("repaired by trying again")
    return module


def _what_a_worker_met(error: Exception) -> Diagnosis | None:
    if isinstance(error, _DamagedKernel):
        return error.diagnosis
    if {type(error).__name__, type(error.__cause__).__name__}.isdisjoint({"SubprocException", "_RemoteTraceback"}):
        return None
    diagnosis = find_cause(error, "compile")
    return diagnosis if diagnosis and diagnosis.code in _MENDED_BY_TRITONS_GUARD else None


def _forget_kernels(codecache: ModuleType) -> None:
    """Inductor remembers each build that it has begun, with its path and its failure."""
    kinds = [codecache.CppCodeCache]
    while kinds:
        kinds += (kind := kinds.pop()).__subclasses__()
        kind.cache.clear()
    if futures := getattr(sys.modules.get("torch._inductor.async_compile"), "CompiledTritonKernels", None):
        futures.cache_clear()
    # The kernels' own modules hold what they have compiled.
    for name in ("modules_no_attr", "cache"):
        getattr(codecache.PyCodeCache, name, {}).clear()
