"""Triton launches. Autotuned and heuristic ones all end in `JITFunction.run`, so that is where they are rescued."""

from __future__ import annotations

import copy
import functools
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from gpuguard._core import policy
from gpuguard._core.containment import contained
from gpuguard._core.dynamo import skip_frame, untraced
from gpuguard._core.errors import PrecheckFailed
from gpuguard._core.ladder import CannotApply, Detour, Fault
from gpuguard._core.patches import Patches
from gpuguard._core.policy import ALLOWED, settings
from gpuguard._core.state import BoundedCache
from gpuguard._recovery import find_fault

from .fallback import AllowedFallback, without_compiler
from .history import HISTORY, Workaround, current_device, driver, fault_of_every_launch, history_of
from .stubs import check_stand_ins_allowed

_DEFAULT_STAGES = 3

is_benchmarking: ContextVar[bool] = ContextVar("gpuguard_benchmarking", default=False)
# By kernel name and settings: the fallback that was allowed, with the driver's fault at that time.
_allowed: BoundedCache[tuple[Any, ...], tuple[AllowedFallback, Fault | None]] = BoundedCache()


@dataclass(slots=True)
class _Launch:
    run: Callable[..., Any]
    kernel: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]  # with `grid` and `warmup`

    def compiled(self, **options: Any) -> Any:
        return self.run(self.kernel, *self.args, **{**self.kwargs, **options})

    def step(self, workaround: Workaround) -> Detour:
        if stages := workaround.num_stages:
            how = f"repaired by lowering num_stages to {stages}; the compiled kernel runs"
            return Detour("repair", how, functools.partial(self.compiled, num_stages=stages))
        if self.kwargs.get("warmup"):
            return Detour("fallback", "", _refuse_warm_up)
        return without_compiler(self.kernel, self.kwargs["grid"], self.args, own_keywords(self.kwargs))


def _refuse_warm_up() -> None:
    raise CannotApply("a warm-up asks for the compiled kernel itself")


def patch(triton: ModuleType, patches: Patches) -> None:
    if hasattr(triton, "backends"):  # Triton 2 is only diagnosed
        patches.wrap(triton.runtime.JITFunction, "run", _guard_run)


def _guard_run(run: Callable[..., Any]) -> Callable[..., Any]:
    @skip_frame
    @functools.wraps(run)
    def guarded(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Spelled out, so that a healthy or repaired launch enters no other frame of ours.
        history = self.__dict__.get(HISTORY)
        has_history = history and (
            history.workarounds or (history.repairs and (settings.has_scopes or "repair" not in ALLOWED[settings.mode]))
        )
        if has_history or driver.fault or settings.scopes_force or "triton" in settings.forced:
            return _launch_with_history(run, self, args, kwargs)
        if driver.repair and (settings.has_scopes or "repair" not in ALLOWED[settings.mode]):
            check_stand_ins_allowed()
        try:
            return run(self, *args, **kwargs)
        except Exception as error:
            failure = error
        try:
            return _recover(run, self, args, kwargs, failure)
        finally:
            del failure  # its traceback holds this frame, and so the tensors

    return guarded


@untraced
def _launch_with_history(run: Callable[..., Any], kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # A decoding model makes many tiny launches, and the whole ladder takes longer than one of them.
    key = (kernel.__name__, settings.installed, settings.mode, settings.forced, settings.disabled)
    is_plain = not settings.has_scopes and not is_benchmarking.get()
    allowed, of_driver = _allowed.get(key, (None, None))
    is_known = is_plain and of_driver is driver.fault
    if allowed and is_known and (kept := allowed.launch(kernel, args, kwargs)):
        return kept
    launch, known = _Launch(run, kernel, args, kwargs), None
    if policy.is_guarded("triton"):
        with contained("triton", "looking up earlier failures"):
            known = _known_workaround(launch)
    if known and not is_benchmarking.get():
        result = known.fault.work_around(launch.step(known))
        if is_plain and (known.fault.is_forced or driver.fault):
            _allowed.remember(key, (AllowedFallback(known.fault), driver.fault))
        return result
    if known and known.num_stages is None:
        raise PrecheckFailed(known.fault.diagnosis)
    try:
        return launch.compiled()
    except Exception as error:
        failure = error
    try:
        return _recover(run, kernel, args, kwargs, failure)
    finally:
        del failure


def _known_workaround(launch: _Launch) -> Workaround | None:
    if fault := fault_of_every_launch(_where(launch.kernel)):
        return Workaround(fault)
    check_stand_ins_allowed()
    if (history := vars(launch.kernel).get(HISTORY)) is None:
        return None
    if history.repairs and not policy.allows("repair") and (repair := history.repairs.get(current_device())):
        repair[0].check_allowed("repair", how=repair[1])
    return history.workarounds.get(history.key(launch.args, launch.kwargs)) if history.workarounds else None


@untraced
def _recover(
    run: Callable[..., Any], kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any], error: Exception
) -> Any:
    """Triton fails before it launches, or with a sticky CUDA error that is never recognised: nothing is written."""
    try:
        launch, workaround = _Launch(run, kernel, args, kwargs), None
        with contained("triton", "choosing a workaround"):
            workaround = _choose_workaround(launch, error)
        if workaround is None or is_benchmarking.get():
            raise error
        return workaround.fault.work_around(launch.step(workaround), cause=error)
    finally:
        del error


def _choose_workaround(launch: _Launch, error: Exception) -> Workaround | None:
    kernel = launch.kernel
    fault = diagnose_failure(error, _where(kernel))
    is_too_large = fault is not None and fault.diagnosis.code == "shared-memory-exceeded"
    if fault is None or (is_too_large and is_benchmarking.get()):  # that is how the autotuner prunes
        return None
    if fault is driver.fault:
        return Workaround(fault)
    if kernel.pre_run_hooks:  # they have run
        launch.kernel = copy.copy(kernel)
        launch.kernel.pre_run_hooks = []
    history = history_of(kernel)
    workaround = Workaround(fault, _stages_that_fit(launch, error) if is_too_large else None)
    return history.workarounds.remember(history.key(launch.args, launch.kwargs), workaround)


def diagnose_failure(error: Exception, where: str) -> Fault | None:
    """None where the error must pass unchanged."""
    fault = find_fault(error, "triton", where)
    if fault and any(frame.f_code.co_name == "_create_driver" for frame, _ in traceback.walk_tb(error.__traceback__)):
        driver.fault = fault
    return fault


def _stages_that_fit(launch: _Launch, error: Any) -> int | None:
    """Pipelining only prefetches. Block sizes stay: the caller's grid depends on them."""
    if "num_stages" in launch.kernel.arg_names or not hasattr(error, "limit"):
        return None  # the kernel's own code reads it
    for stages in range((launch.kwargs.get("num_stages") or _DEFAULT_STAGES) - 1, 0, -1):
        if launch.compiled(num_stages=stages, warmup=True).metadata.shared <= error.limit:
            return stages
    return None


def own_keywords(kwargs: dict[str, Any]) -> dict[str, Any]:
    """What the user wrote in `kernel[grid](...)`, without what Triton adds on the way to `run`."""
    own = kwargs.copy()
    own.pop("grid", None)
    own.pop("warmup", None)
    return own


def _where(kernel: Any) -> str:
    return f"Triton kernel {kernel.__name__}"
