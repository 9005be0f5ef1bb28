"""TorchScript compiles a decorated function's own source, so it must look names up in that function too."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from gpuguard._core import imports
from gpuguard._core.containment import contained


@functools.cache
def resolve_names_past(wrappers_module: str) -> None:
    """This is part of the decorator, which exists in every mode, and so no setting turns it off."""

    def patch(jit: ModuleType) -> None:
        with contained("scope", "preparing for TorchScript"):
            get_closure = jit.get_closure

            @functools.wraps(get_closure)
            def of_the_decorated(function: Any, /, *args: Any, **kwargs: Any) -> Any:
                while getattr(function, "__globals__", {}).get("__name__") == wrappers_module:
                    function = function.__wrapped__
                return get_closure(function, *args, **kwargs)

            vars(jit)["get_closure"] = of_the_decorated

    imports.after_import("torch._jit_internal", patch)
