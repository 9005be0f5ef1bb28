"""The second run of `guard(retry=True)`: no compiled code, and every site on its fallback."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from gpuguard._core import patching, policy
from gpuguard._core.dynamo import untraced
from gpuguard._core.policy import Scope
from gpuguard._core.state import ForkSafeLock
from gpuguard._integrations import INTEGRATIONS

SAFE_PATHS = frozenset(each.site for each in INTEGRATIONS if each.is_bypassed_on_retry)

_lock = ForkSafeLock()
_stance = contextlib.ExitStack()
_stance_users = 0


def on_safe_paths(function: Callable[..., Any], scope: Scope) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with _safe_paths(scope):
            return function(*args, **kwargs)

    async def run_async(*args: Any, **kwargs: Any) -> Any:
        with _safe_paths(scope):
            return await function(*args, **kwargs)

    return run_async if inspect.iscoroutinefunction(function) else untraced(run)


@contextlib.contextmanager
def _safe_paths(scope: Scope) -> Iterator[None]:
    policy.settings.scopes_force = True
    patching.on_forced(SAFE_PATHS)
    with policy.entered(Scope(scope.name, forced=SAFE_PATHS)), _compiled_code_bypassed():
        yield


@contextlib.contextmanager
def _compiled_code_bypassed() -> Iterator[None]:
    """Have torch.compile's wrappers run their originals. torch's switch is for the whole process, hence the count."""
    global _stance_users
    dynamo = sys.modules.get("torch._dynamo")
    with _lock:
        if not _stance_users and hasattr(dynamo, "set_stance"):
            _stance.enter_context(sys.modules["torch.compiler"].set_stance("force_eager"))
            _count_uncompiled_runs(1)
            _stance.callback(_count_uncompiled_runs, -1)
        _stance_users += 1
    try:
        yield
    finally:
        with _lock:
            _stance_users -= 1
            if not _stance_users:
                _stance.close()


def _count_uncompiled_runs(change: int) -> None:
    policy.settings.uncompiled_runs += change
