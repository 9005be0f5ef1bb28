"""Triton's compiler: check the toolchain before LLVM runs, and compile by another route where it does not fit."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from gpuguard._core import policy
from gpuguard._core.containment import contained
from gpuguard._core.dynamo import untraced
from gpuguard._core.errors import PrecheckFailed
from gpuguard._core.parameters import Parameter
from gpuguard._core.patches import ModuleOf, Patches
from gpuguard._core.state import BoundedCache, delaying_forks

from .active_route import active_route

if TYPE_CHECKING:
    from .toolchain_repair import ToolchainMismatch

FIRST_SAFE_ARCH = 80  # below it, an old Triton aborts on some kernels

_mismatches: BoundedCache[Hashable, ToolchainMismatch | None] = BoundedCache()


def _backend_class() -> Any:
    """None for Triton 2 and for other vendors' builds."""
    backend = getattr(sys.modules.get("triton.backends"), "backends", {}).get("nvidia")
    return backend and backend.compiler


def precheck(arch: int) -> ToolchainMismatch | None:
    if not (policy.is_guarded("triton") and _backend_class()):
        return None
    with contained("triton", "checking the toolchain"):
        from gpuguard._machine.triton_install import ptxas_settings

        if (key := (arch, ptxas_settings())) not in _mismatches:
            with delaying_forks():
                _mismatches.remember(key, _check_toolchain(arch))
        return _mismatches.get(key)
    return None


def _check_toolchain(arch: int) -> ToolchainMismatch | None:
    from gpuguard._diagnosis.checks.toolchain import find_mismatch, read_toolchain
    from gpuguard._machine.triton_install import read_triton

    triton = read_triton(Path(sys.modules["triton"].__path__[0]), arch)
    if triton is None:
        return None
    chain = read_toolchain(triton)
    if chain.ptxas:  # otherwise Triton might hang on the one that does not work
        chain = read_toolchain(triton.with_its_choice())
    if find_mismatch(chain) is None:
        return None
    from gpuguard._diagnosis.checks.toolchain_faults import check_toolchain

    from .toolchain_repair import plan_repair

    diagnosis = check_toolchain(chain)
    return plan_repair(chain, diagnosis) if diagnosis else None


def patch(triton: ModuleType, patches: Patches) -> None:
    if not _backend_class():
        return
    backend: Any = ModuleOf(_backend_class().parse_options)
    guarded = untraced(_guard_compile(triton.compiler.compiler.compile))
    for module in (triton.compiler.compiler, triton.compiler, triton):
        patches.set(module, "compile", guarded)
    patches.wrap(backend, "get_ptxas" if hasattr(backend, "get_ptxas") else "_path_to_binary", _redirect_ptxas)
    patches.wrap(backend.CUDABackend, "hash", _tag_cache_key)
    patches.wrap(backend.CUDABackend, "make_cubin", _assemble_for_gpu)
    # From 3.3, Triton multiplies matrices on old cards without their tensor cores, and raises where it fails.
    if triton.__version__.startswith(("3.0.", "3.1.", "3.2.")):
        patches.wrap(backend.CUDABackend, "make_ttgir", _try_in_child_first)


def _guard_compile(compile: Callable[..., Any]) -> Callable[..., Any]:
    source_of, target_of = Parameter(compile, "src", 0), Parameter(compile, "target", 1)
    options_of = Parameter(compile, "options", 2)

    @functools.wraps(compile)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        def compile_for(target: Any, options: Any) -> Any:
            return options_of.call_with(compile, *target_of.replaced(args, kwargs, target), options)

        options, mismatch = options_of.value(args, kwargs), None
        target = target_of.value(args, kwargs) or sys.modules["triton"].runtime.driver.active.get_current_target()
        if getattr(target, "backend", None) == "cuda":
            with contained("triton", "checking the toolchain"):
                found = precheck(int(target.arch))
                mismatch = None if found is None or found.is_avoided_by(options or {}) else found
        if mismatch is None:
            return target_of.call_with(compile, args, kwargs, target)
        return mismatch.compile(compile_for, source_of.value(args, kwargs), target, options)

    return guarded


def _redirect_ptxas(find: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(find)
    def find_for_route(*args: Any, **kwargs: Any) -> Any:
        route = active_route.get()
        if route is None or route.ptxas is None:
            return find(*args, **kwargs)
        from gpuguard._machine.triton_questions import Tool

        return Tool(str(route.ptxas.path), str(route.ptxas.cuda))

    return find_for_route


def _tag_cache_key(backend_hash: Callable[..., str]) -> Callable[..., str]:
    @functools.wraps(backend_hash)
    def hash_for_route(backend: Any, /, *args: Any, **kwargs: Any) -> str:
        if route := active_route.get():
            return route.cache_tag
        try:
            return backend_hash(backend, *args, **kwargs)
        except RuntimeError:  # Inductor asks before it compiles, and Triton runs the missing ptxas for the answer
            if (mismatch := precheck(int(backend.target.arch))) and mismatch.route:
                return mismatch.route.cache_tag
            raise

    return hash_for_route


def _assemble_for_gpu(stage: Any) -> Any:
    is_static = isinstance(stage, staticmethod)
    make_cubin = stage.__func__ if is_static else stage
    first = 0 if is_static else 1
    ptx, options = Parameter(make_cubin, "src", first), Parameter(make_cubin, "opt", first + 2)
    capability = Parameter(make_cubin, "capability", first + 3)

    @functools.wraps(make_cubin)
    def make_for_route(*args: Any, **kwargs: Any) -> Any:
        if (route := active_route.get()) is None:
            return make_cubin(*args, **kwargs)
        from .toolchain_repair import assemble

        for_the_gpu = functools.partial(capability.call_with, make_cubin, args, kwargs, route.gpu_arch)
        return assemble(route, ptx.value(args, kwargs), options.value(args, kwargs), for_the_gpu)

    return staticmethod(make_for_route) if is_static else make_for_route


def _try_in_child_first(stage: Any) -> Any:
    make_ttgir = stage.__func__
    module, options = Parameter(make_ttgir, "mod", 0), Parameter(make_ttgir, "opt", 2)
    capability = Parameter(make_ttgir, "capability", 3)

    @functools.wraps(make_ttgir)
    def make_if_safe(*args: Any, **kwargs: Any) -> Any:
        arch = capability.value(args, kwargs)
        if arch < FIRST_SAFE_ARCH and policy.is_guarded("triton"):
            with contained("triton", "trying a kernel in a child process"):
                from .trial import check_for_abort

                if diagnosis := check_for_abort(str(module.value(args, kwargs)), arch, options.value(args, kwargs)):
                    raise PrecheckFailed(diagnosis)
        return make_ttgir(*args, **kwargs)

    return staticmethod(make_if_safe)
