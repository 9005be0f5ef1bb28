"""The Triton kernels that Inductor writes: carry a repair to its worker processes, and keep it out of its cache."""

import functools
import os
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from gpuguard._core import journal, patching, report_file
from gpuguard._core.containment import contained
from gpuguard._core.parameters import Parameter
from gpuguard._core.patches import Patches
from gpuguard._core.policy import Mode, settings
from gpuguard._integrations.triton.compiler import precheck
from gpuguard._integrations.triton.stubs import do_workers_need_stand_ins

_REPAIRS = "_gpuguard_repairs"


def patch_compiler(async_compile: ModuleType, patches: Patches) -> None:
    def guard(compile_kernel: Callable[..., Any]) -> Callable[..., Any]:
        parameters = Parameter(compile_kernel, "kernel_name", 1), Parameter(compile_kernel, "source_code", 2)

        @functools.wraps(compile_kernel)
        def triton(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            kernel_name, source_code = (parameter.value((self, *args), kwargs) for parameter in parameters)
            gpu = re.search(r"DeviceProperties\(type='cuda'.*?\bcc=(\d+)", source_code)
            if mismatch := gpu and precheck(int(gpu[1])):
                route = mismatch.check_allowed(kernel_name)
                send_guard_to_workers(async_compile, patches)
            elif gpu and do_workers_need_stand_ins():
                send_guard_to_workers(async_compile, patches)
            elif _may_workers_be_guarded():
                _route_tasks(async_compile, patches, _compile_unguarded)
            kernel = compile_kernel(self, *args, **kwargs)
            if mismatch and hasattr(kernel, "result"):  # a future; a compile in this process has announced itself
                vars(self).setdefault(_REPAIRS, []).append(functools.partial(mismatch.announce, kernel_name, route))
            return kernel

        return triton

    def announce_repairs(wait_for_workers: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(wait_for_workers)
        def wait(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            repairs = vars(self).pop(_REPAIRS, ())
            result = wait_for_workers(self, *args, **kwargs)  # it also loads each kernel
            for announce in repairs:
                announce()
            return result

        return wait

    patches.wrap(async_compile.AsyncCompile, "triton", guard)
    patches.wrap(async_compile.AsyncCompile, "wait", announce_repairs)


def send_guard_to_workers(async_compile: ModuleType, patches: Patches) -> None:
    """Only once there is something to repair, so that the workers of a healthy job never import gpuguard."""
    _route_tasks(async_compile, patches, _compile_under_guard)


def _may_workers_be_guarded() -> bool:
    """Workers that start from Inductor's own script know what they are, and start with the guard off.

    Forked and spawned ones look like any other child, so their first task has to tell them.
    """
    method = getattr(sys.modules.get("torch._inductor.config"), "worker_start_method", "subprocess")
    return method != "subprocess"


def _route_tasks(async_compile: ModuleType, patches: Patches, route: Callable[..., Any]) -> None:
    task = getattr(async_compile, "_worker_compile_triton", None)
    present = getattr(task, "func", None)
    if task is None or present in (route, _compile_under_guard):
        return
    original = task.args[-1] if present is _compile_unguarded else task
    patches.set(async_compile, "_worker_compile_triton", functools.partial(route, os.getpid(), original))


def _compile_under_guard(parent: int, compile_kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs in a worker. The parent has already consulted the mode, and will say what was done."""
    _leave_talking_to(parent, "repair")
    return compile_kernel(*args, **kwargs)


def _compile_unguarded(parent: int, compile_kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs in a worker, whose failures go back to the parent: only that knows the mode of the scope."""
    _leave_talking_to(parent, "off")
    return compile_kernel(*args, **kwargs)


def _leave_talking_to(parent: int, mode: Mode) -> None:
    if os.getpid() != parent:
        journal.logger.disabled = True
        report_file.keep_at("")
        settings.mode, settings.disabled, settings.forced = mode, frozenset(), frozenset()
        patching.apply()


def patch_cache_key(codecache: ModuleType, patches: Patches) -> None:
    """Inductor's graph cache bundles compiled kernels, under a key that knows nothing of ptxas."""

    def tag(describe_graph: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(describe_graph)
        def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
            describe_graph(self, *args, **kwargs)
            with contained("triton", "keying Inductor's cache"):
                if tags := _route_tags():
                    self.gpuguard_routes = tags

        return __init__

    if hasattr(codecache, "FxGraphHashDetails"):
        patches.wrap(codecache.FxGraphHashDetails, "__init__", tag)


def _route_tags() -> list[str]:
    torch = sys.modules["torch"]
    if torch.version.hip or not torch.cuda.is_initialized():
        return []
    capabilities = {torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())}
    mismatches = (precheck(major * 10 + minor) for major, minor in sorted(capabilities))
    return [mismatch.route.cache_tag for mismatch in mismatches if mismatch and mismatch.route]
