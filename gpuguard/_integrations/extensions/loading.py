"""Each extension is read as it is loaded: one without code for the card may exit at a launch, or return garbage."""

import functools
import os
import sys
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from types import ModuleType
from typing import Any

from gpuguard._core import policy
from gpuguard._core.containment import contained
from gpuguard._core.patches import Patches
from gpuguard._machine.suspects import has_gpu

from . import SITE

_NO_EXTENSIONS = frozenset({*sys.stdlib_module_names, "torch", "functorch", "triton", "numpy", "scipy", "pandas"})


def watch(torch: ModuleType, patches: Patches) -> None:
    if not torch.version.cuda:
        return
    seen: set[str] = set()

    def check(path: str, module: ModuleType | None = None) -> None:
        if (key := f"{path} {module is None}") not in seen and policy.is_guarded(SITE):
            seen.add(key)
            with contained(SITE, f"reading {os.path.basename(path)}"):
                _check(path, module, patches)

    def check_module(module: ModuleType) -> None:
        spec = module.__spec__
        if spec and isinstance(spec.loader, ExtensionFileLoader) and spec.name.split(".")[0] not in _NO_EXTENSIONS:
            check(spec.loader.path, module)

    def check_libraries(*_: object) -> None:
        for path in list(torch.ops.loaded_libraries):
            check(path)

    patches.wrap(ExtensionFileLoader, "exec_module", functools.partial(_followed_by, check_module))
    patches.wrap(type(torch.ops), "load_library", functools.partial(_followed_by, check_libraries))
    check_libraries()
    for module in list(sys.modules.values()):
        if type(module) is ModuleType:  # a lazy module would load if it were read
            check_module(module)


def _followed_by(check: Callable[[Any], None], load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def loading(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = load(self, *args, **kwargs)
        check(next(iter((*args, *kwargs.values()))))
        return result

    return loading


def _check(path: str, module: ModuleType | None, patches: Patches) -> None:
    if has_gpu():
        from .checking import check_library

        check_library(path, module, patches)
