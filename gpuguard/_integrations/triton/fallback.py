"""The fallback for a Triton launch: the user's own, else the kernel's own code as torch ops."""

from typing import Any

from gpuguard import _executor
from gpuguard._core.journal import Event
from gpuguard._core.ladder import CannotApply, Detour, Fault

from .user_fallbacks import USER_FALLBACK, call_user_fallback, user_fallback_of

_BY_USERS_FALLBACK = "the function given to gpuguard.register_fallback runs in the kernel's place"
_AS_TORCH_OPS = "the kernel runs as torch ops, with the same results but slower"


def without_compiler(kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Detour:
    """The step's result is what the launch returns. Run it `untraced`."""

    def run_users_fallback() -> _executor.KeptKernel:
        for hook in kernel.pre_run_hooks:
            hook(*args, **kwargs)
        call_user_fallback(kernel, args, kwargs)
        return _kept_user_fallback(kernel, args, kwargs)

    def run_as_torch_ops() -> Any:
        try:
            return _executor.launch(kernel, grid, args, kwargs, as_fallback=True)
        except _executor.NotExecutable as refusal:
            raise CannotApply(str(refusal)) from None

    if user_fallback_of(kernel):
        return Detour("fallback", _BY_USERS_FALLBACK, run_users_fallback)
    return Detour("fallback", _AS_TORCH_OPS, run_as_torch_ops)


class AllowedFallback:
    """The short way for a kernel whose fault has been worked around before, under the same settings."""

    def __init__(self, fault: Fault) -> None:
        self._fault = fault
        self._event: Event | None = None

    def launch(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`kwargs` has the grid. None means that nothing has happened, and that the launch must go down the ladder."""
        own = kwargs.copy()
        grid = own.pop("grid")
        if own.pop("warmup", False) or kernel.pre_run_hooks or USER_FALLBACK in vars(kernel):
            return None
        try:
            kept = _executor.launch(kernel, grid, args, own, True)
        except _executor.NotExecutable:
            return None
        if self._event is None or self._event.is_forgotten:
            self._event = self._fault.record_fallback(_AS_TORCH_OPS)
        else:
            self._event.count += 1
        return kept


def _kept_user_fallback(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _executor.KeptKernel:
    """For a library that launches the returned kernel again. The function gets its arguments as it did at first."""
    given = {p.name: p.default for p in kernel.params} | dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    options = {name: value for name, value in kwargs.items() if name not in kernel.arg_names}
    positional, keywords = kernel.arg_names[: len(args)], [name for name in kwargs if name not in options]

    def relaunch(_: Any, arguments: dict[str, Any]) -> None:
        by_name = {name: arguments[name] for name in keywords}
        call_user_fallback(kernel, tuple(arguments[name] for name in positional), by_name | options)

    return _executor.KeptKernel(kernel, given, options, relaunch)


def can_run_without_compiler(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether an autotuned configuration is worth choosing: some fail a static_assert, by design."""
    from triton.compiler.errors import CompileTimeAssertionFailure
    from triton.runtime.errors import OutOfResources

    try:
        _executor.prepare(kernel, args, kwargs, as_fallback=True)
    except (CompileTimeAssertionFailure, OutOfResources):
        return False
    except _executor.NotExecutable:
        return user_fallback_of(kernel) is not None
    return True
