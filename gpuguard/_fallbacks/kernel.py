"""The last rungs for a Triton launch: the user's twin, else the kernel's own code as torch ops."""

from __future__ import annotations

from typing import Any

from .. import _executor
from .._ladder import Fault
from .twins import call_twin, twin_of


def run_without_compiler(
    kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], fault: Fault, cause: Exception | None
) -> None:
    """`cause` is the failure of this very launch; None where the fault was already known. Call it `untraced`."""
    fault.require_fallback(cause)
    if twin := twin_of(kernel):
        fault.fell_back("the function given to gpuguard.register_fallback runs in the kernel's place")
        for hook in kernel.pre_run_hooks:
            hook(*args, **kwargs)
        call_twin(twin, kernel, args, kwargs)
        return
    try:
        _executor.launch(kernel, grid, args, kwargs)
    except _executor.NotExecutable as refusal:
        obstacle = str(refusal)
    else:
        fault.fell_back("the kernel runs as torch ops, with the same results but slower")
        return
    if cause is None:
        raise fault.refusal(obstacle)
    fault.give_up(cause, obstacle)
    raise cause


def can_run_without_compiler(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether an autotuned configuration is worth choosing: some fail a static_assert, by design."""
    from triton.compiler.errors import CompileTimeAssertionFailure

    try:
        _executor.prepare(kernel, args, kwargs)
    except CompileTimeAssertionFailure:
        return False
    except _executor.NotExecutable:
        return twin_of(kernel) is not None
    return True
