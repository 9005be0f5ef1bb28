"""Where Triton cannot build or load its C modules, those of `gpuguard._launcher` stand in."""

import functools
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpuguard._core import policy
from gpuguard._core.containment import contained
from gpuguard._core.errors import GuardError
from gpuguard._core.ladder import Fault, add_note
from gpuguard._core.record import Diagnosis
from gpuguard._diagnosis.runtime import find_cause
from gpuguard._recovery import find_fault

from .history import driver

_HOW = "repaired by calling the CUDA driver directly, for which nothing is built; kernels stay compiled"


def guard_stubs(load: Callable[..., Any]) -> Callable[..., Any]:
    """`load` is Triton's `compile_module_from_src` or `compile_module_from_file`."""

    @functools.wraps(load)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        def stand_in(fault: Fault, cause: Exception | None = None) -> Any:
            with contained("triton", "standing in for Triton's launcher"):
                return _stand_in(inspect.signature(load).bind(*args, **kwargs).arguments, fault, cause)
            return None

        if driver.repair and policy.is_guarded("triton") and (module := stand_in(driver.repair)):
            return module
        try:
            return load(*args, **kwargs)
        except Exception as error:
            fault = find_fault(error, "triton", "building Triton's launcher", _diagnose)
            if fault and (module := stand_in(fault, error)):
                return module
            raise

    return guarded


def _diagnose(error: Exception) -> Diagnosis | None:
    """The source is Triton's own, so a module that does not load is never the user's bug."""
    from gpuguard._diagnosis.catalogue import describe

    diagnosis = find_cause(error, "triton")
    if diagnosis is None and isinstance(error, ImportError) and error.path:
        summary = "The C compiler built a module for Triton that does not load."
        return describe("host-compile-failed", summary=summary, problem=str(error))
    return diagnosis


def _stand_in(request: dict[str, Any], fault: Fault, cause: Exception | None) -> Any:
    """None for a module that is not one of the two, or whose source is not recognised."""
    from gpuguard._launcher import modules
    from gpuguard._launcher.source import Unrecognised

    if request["name"] not in (modules.UTILS, modules.LAUNCHER):
        return None
    source = request["src"] if "src" in request else Path(request["src_path"]).read_text(encoding="utf-8")
    try:
        module = modules.stand_in(request["name"], source)
    except Unrecognised as reason:
        if cause:
            add_note(cause, f"gpuguard cannot stand in for this Triton's {request['name']}: {reason}.")
        return None
    if fault is not driver.repair:
        fault.record_repair(_HOW, cause)
        driver.repair = fault
    return module


def guard_launcher(initialise: Callable[..., None]) -> Callable[..., None]:
    """`initialise` is that of Triton's CudaLauncher."""

    @functools.wraps(initialise)
    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        if announce_stand_ins():
            with contained("triton", "shortening a launch"):
                from gpuguard._compat.toolkits import Release
                from gpuguard._launcher import LAST_TRITON, modules

                if Release.parse(sys.modules["triton"].__version__) <= LAST_TRITON:
                    modules.shorten(self)

    return __init__


def announce_stand_ins() -> bool:
    """For each kernel that is loaded: return whether the stand-ins serve it, or raise if the mode forbids that."""
    if driver.repair is None or not policy.is_guarded("triton"):
        return False
    driver.repair.record_repair(_HOW)
    return True


def check_stand_ins_allowed() -> None:
    """Triton keeps the launchers that stand in for its own, but a strict scope must still refuse them."""
    if driver.repair and not policy.allows("repair") and policy.is_guarded("triton"):
        driver.repair.check_allowed("repair", how=_HOW)


def do_workers_need_stand_ins() -> bool:
    """Inductor's workers build `cuda_utils` again, in a cache of their own, though this process may have found one."""
    if not policy.is_guarded("triton"):
        return False
    try:
        sys.modules["triton"].runtime.driver.active.utils  # noqa: B018 (Triton builds it on first use)
    except GuardError:
        raise
    except Exception:
        return False  # Inductor is about to meet the same error
    return announce_stand_ins() or (_lacks_compiler() and policy.allows("repair"))


@functools.cache
def _lacks_compiler() -> bool:
    from gpuguard._machine.host import read_host

    with contained("triton", "looking for a compiler"):
        host = read_host()
        return not host.c.path or bool(host.python_lacks)
    return False
