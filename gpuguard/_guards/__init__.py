"""The only code that patches anything: one thin, reversible module for each seam."""

from __future__ import annotations

import functools
import importlib
import sys
import threading
from types import ModuleType
from typing import NamedTuple

import wrapt

from .._containment import contained
from .patches import Patches


class Seam(NamedTuple):
    """Once `target` is imported, `patcher` ("module:function", in this package) gets it and a `Patches`."""

    site: str
    target: str
    patcher: str


SEAMS: tuple[Seam, ...] = (
    Seam("device", "torch", "device:patch"),
    Seam("compile", "torch", "compile:patch_forward"),
    Seam("compile", "torch._inductor.compile_fx", "compile:patch_backward"),
    Seam("compile", "torch._dynamo.config", "triton_imports:hide_if_broken"),
    Seam("triton", "triton", "triton_launch:patch"),
    Seam("triton", "triton", "triton_autotuner:patch"),
    Seam("triton", "triton", "triton_compiler:patch"),
    Seam("triton", "torch._inductor.async_compile", "inductor_kernels:patch_compiler"),
    Seam("triton", "torch._inductor.codecache", "inductor_kernels:patch_cache_key"),
    Seam("triton", "triton", "cache_triton:patch"),
    Seam("triton", "triton", "host_build_triton:patch"),
    Seam("triton", "torch._inductor.triton_bundler", "cache_inductor:patch_bundles"),
    Seam("triton", "torch._inductor.runtime.triton_heuristics", "cache_inductor_modules:patch_kernels"),
    Seam("compile", "torch._inductor.utils", "cache_inductor:patch_folder"),
    Seam("compile", "torch._inductor.runtime.runtime_utils", "cache_inductor:patch_folder"),
    Seam("compile", "torch._inductor.runtime.cache_dir_utils", "cache_inductor:patch_folder"),
    Seam("compile", "torch._inductor.runtime.autotune_cache", "cache_inductor:patch_best_configs"),
    Seam("compile", "torch._inductor.codecache", "cache_inductor:patch_files"),
    Seam("compile", "torch._inductor.codecache", "cache_inductor_modules:patch"),
    Seam("compile", "torch._inductor.output_code", "cache_inductor_modules:patch_graphs"),
    Seam("compile", "torch._inductor.async_compile", "cache_inductor_modules:patch_workers"),
    Seam("compile", "torch._inductor.cpp_builder", "host_build_inductor:patch"),
    Seam("compile", "torch._inductor.runtime.static_cuda_launcher", "static_launcher:patch"),
    Seam("sdpa", "torch", "sdpa:patch"),
    Seam("xformers", "xformers.ops.fmha", "xformers:patch"),
    Seam("xformers", "mslk.attention.fmha", "xformers:patch"),
    Seam("xformers", "xformers", "xformers_missing:hide_unloadable"),
    Seam("xformers", "xformers", "xformers_flash_attn:patch"),
    Seam("xformers", "xformers.ops", "xformers_missing:supply_attention"),
    Seam("scope", "torch.autograd.function", "backward_scope:patch"),
    Seam("traceback", "sys", "tracebacks:patch_hooks"),
    Seam("traceback", "IPython.core.interactiveshell", "tracebacks:patch_ipython"),
)

_lock = threading.RLock()
_wanted: set[Seam] = set()
_awaited: set[Seam] = set()
_applied: dict[Seam, Patches] = {}


def apply(*, on: bool, disabled: frozenset[str] = frozenset()) -> None:
    """Bring the patches in line with the settings, now and as libraries are imported."""
    with _lock:
        _wanted.clear()
        _wanted.update(seam for seam in SEAMS if on and seam.site not in disabled)
        for seam in reversed([seam for seam in _applied if seam not in _wanted]):
            _applied.pop(seam).undo()
        new = [seam for seam in SEAMS if seam in _wanted and seam not in _awaited and seam not in _applied]
        _awaited.update(new)
    # Outside the lock: a hook imports modules, and another thread's import may be waiting for the lock.
    for seam in new:
        if sys.modules.get(seam.target, True) is not None:
            wrapt.register_post_import_hook(functools.partial(_patch, seam), seam.target)


def prepare_rehearsal(sites: frozenset[str]) -> None:
    """On a healthy machine these two guards stay out of the way, so they must be told when they become forced."""
    for site in sites & {"device", "sdpa"}:
        if guard := sys.modules.get(f"{__name__}.{site}"):
            guard.prepare_rehearsal()


def _patch(seam: Seam, target: ModuleType) -> None:
    with _lock:
        _awaited.discard(seam)
        if seam not in _wanted or seam in _applied:
            return
        patches = _applied[seam] = Patches()
    module, function = seam.patcher.split(":")
    with contained(seam.site, f"patching {seam.target}"):
        try:
            getattr(importlib.import_module(f"{__name__}.{module}"), function)(target, patches)
        except Exception:
            patches.undo()  # half a guard is worse than none
            raise
