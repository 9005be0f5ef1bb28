"""A scope's mode also holds in its backward pass, which runs later and often on another thread."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from gpuguard._core import patching
from gpuguard._core.dynamo import skip_frame
from gpuguard._core.integration import Integration, PatchPoint
from gpuguard._core.patches import Patches
from gpuguard._core.policy import active_scope, settings


def follow_scopes_into_backward() -> None:
    """That patch costs a little on each autograd.Function, so it waits for the first scope."""
    settings.has_scopes = True
    patching.register(Integration("scope", __package__, (PatchPoint("torch.autograd.function", "backward:patch"),)))


def patch(function_module: ModuleType, patches: Patches) -> None:
    """Guarded code runs in a backward pass only inside an autograd.Function, whose node `current_scope` can reach."""

    def remembering_scope(initialise: Callable[..., None]) -> Callable[..., None]:
        @skip_frame
        def __init__(node: Any, /, *args: Any, **kwargs: Any) -> None:
            initialise(node, *args, **kwargs)
            if scope := active_scope.get():
                node._gpuguard_scope = scope

        return __init__

    patches.wrap(function_module.BackwardCFunction, "__init__", remembering_scope)
