"""The autotuner times kernels that may not compile. Let it settle on a configuration, and rescue the real launch."""

import functools
import math
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from gpuguard._core import policy
from gpuguard._core.dynamo import untraced
from gpuguard._core.parameters import Parameter
from gpuguard._core.patches import Patches

from .fallback import can_run_without_compiler
from .history import fault_of_every_launch
from .launch import diagnose_failure, is_benchmarking, own_keywords

_SLOWER_THAN_ANY_KERNEL = 1e30  # yet faster than infinity, which marks a configuration that cannot run at all

# The tuners that got a stand-in for a time, during the measurement that is under way.
_untimed: ContextVar[set[int]] = ContextVar("gpuguard_untimed")


class _HasWinner(dict[str, Any]):
    pass


class _NotWorthSaving(Exception):
    pass


def patch(triton: ModuleType, patches: Patches) -> None:
    if not hasattr(triton, "backends"):
        return
    autotuner = triton.runtime.Autotuner

    def defer_benchmarker(initialise: Callable[..., None]) -> Callable[..., None]:
        """Triton 3.2 and 3.3 end this by asking the driver for its timer, which fails a library's import."""

        @functools.wraps(initialise)
        def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
            try:
                initialise(self, *args, **kwargs)
            except Exception as error:
                fault = hasattr(self, "base_fn") and diagnose_failure(error, f"autotuning {self.base_fn.__name__}")
                if not fault:
                    raise
                fault.check_allowed("repair", error)
                self.do_bench = lambda *a, **k: triton.runtime.driver.active.get_benchmarker()(*a, **k)

        return __init__

    patches.wrap(autotuner, "__init__", defer_benchmarker)
    patches.wrap(autotuner, "_bench", _guard_benchmark)
    if hasattr(autotuner, "check_disk_cache"):
        patches.wrap(autotuner, "check_disk_cache", _guard_disk_cache)


def _place(tuner: Any) -> str:
    return f"Triton kernel {getattr(getattr(tuner, 'base_fn', None), '__name__', 'under autotuning')}"


def _guard_benchmark(bench: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(bench)
    def guarded(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        where = _place(self)
        if not (policy.is_guarded("triton") and fault_of_every_launch(where)):
            token = is_benchmarking.set(True)
            try:
                return bench(self, *args, **kwargs)
            except Exception as error:
                fault = diagnose_failure(error, where)
                if fault is None:
                    raise
                fault.check_allowed("repair", error)
            finally:
                is_benchmarking.reset(token)
        config = kwargs.pop("config")
        return [_stand_in_time(self, args, own_keywords({**kwargs, **config.all_kwargs()}))] * 3

    return untraced(guarded)


def _stand_in_time(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> float:
    """The first configuration that the fallback accepts wins; the others need not be looked at."""
    _untimed.get(set()).add(id(tuner))
    # `nargs` is new for each launch, and is where Triton itself keeps that launch's state.
    if isinstance(tuner.nargs, _HasWinner) or not can_run_without_compiler(tuner.fn, args, kwargs):
        return math.inf
    tuner.nargs = _HasWinner(tuner.nargs or {})
    return _SLOWER_THAN_ANY_KERNEL


def _guard_disk_cache(check: Callable[..., Any]) -> Callable[..., Any]:
    """Timings that were never measured must not reach the cache, where a repaired machine would believe them."""

    timer = Parameter(check, "bench_fn", 3)

    @functools.wraps(check)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        tuner, benchmark, has_run = args[0], timer.value(args, kwargs), False

        def measure(*its_args: Any, **its_kwargs: Any) -> Any:
            nonlocal has_run
            has_run = True
            token = _untimed.set(untimed := set[int]())
            try:
                result = benchmark(*its_args, **its_kwargs)
            finally:
                _untimed.reset(token)
            if id(tuner) in untimed:
                raise _NotWorthSaving
            return result

        try:
            return timer.call_with(check, args, kwargs, measure)
        except _NotWorthSaving:
            return False
        except Exception as error:
            if has_run or not diagnose_failure(error, _place(tuner)):
                raise
        benchmark()
        return False

    return untraced(guarded)
