"""Keeping Dynamo out of our code. Under torch.compile it would otherwise compile any frame that holds a tensor."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")
_F = TypeVar("_F", bound=Callable[..., Any])


def _frame_hooks() -> Any:
    """Dynamo's C half, which `import torch` loads; its Python half takes a second to import."""
    core = sys.modules.get("torch._C")
    return core and core._dynamo.eval_frame


def skip_frame(function: _F) -> _F:
    """Run this function's own frame as plain Python. Its callees are still compiled, and it can still be inlined."""
    if hooks := _frame_hooks():
        if hasattr(hooks, "skip_code"):
            hooks.skip_code(function.__code__)
        else:
            strategy = hooks._FrameExecStrategy(hooks._FrameAction.SKIP, hooks._FrameAction.DEFAULT)
            hooks.set_code_exec_strategy(function.__code__, strategy)
    return function


def untraced(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Run the function and all that it calls as plain Python. Apply it after torch is imported."""
    hooks = _frame_hooks()
    if not hooks:
        return function

    @skip_frame
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        previous = hooks.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            hooks.set_eval_frame(previous)

    return functools.wraps(function)(call)
