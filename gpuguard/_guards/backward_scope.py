"""A scope's mode also holds in its backward pass, which runs later and often on another thread."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from .._dynamo import skip_frame
from .._policy import active_scope
from .patches import Patches


def patch(function_module: ModuleType, patches: Patches) -> None:
    """Guarded code runs in a backward pass only inside an autograd.Function, whose node `current_scope` can reach."""

    @skip_frame
    def __init__(node: Any) -> None:
        if scope := active_scope.get():
            node._gpuguard_scope = scope

    patches.set(function_module.BackwardCFunction, "__init__", __init__)
