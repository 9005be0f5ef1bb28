"""Functions that are bound with pybind11. They pass no dispatcher, and nothing tells whether they have CPU code."""

import functools
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType
from typing import Any

from gpuguard._borrowing.operators import tensors_in
from gpuguard._core import policy
from gpuguard._core.dynamo import untraced
from gpuguard._core.patches import Patches

from . import SITE
from .library import Extension


def stop_launches(extension: Extension, module: ModuleType, patches: Patches) -> None:
    """A call with a tensor on a card that the extension lacks is refused."""
    members = list(vars(module).values())
    refusing = {id(each): _refusing(extension, each) for each in members if isinstance(each, BuiltinFunctionType)}
    for holder in {module, *(each for each in list(sys.modules.values()) if type(each) is ModuleType)}:
        for name, value in list(vars(holder).items()):
            if id(value) in refusing:
                patches.set(holder, name, refusing[id(value)])
    for kind in (each for each in members if isinstance(each, type) and each.__module__ == module.__name__):
        for name, method in list(vars(kind).items()):
            if type(method).__name__ == "instancemethod":
                patches.set(kind, name, _refusing(extension, method))


def _refusing(extension: Extension, function: Callable[..., Any]) -> Callable[..., Any]:
    @untraced
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        cards = {tensor.device for value in (*args, *kwargs.values()) for tensor in tensors_in(value) if tensor.is_cuda}
        fault = next(filter(None, map(extension.fault_on, cards)), None) if policy.is_guarded(SITE) else None
        if fault:
            raise fault.refusal(f"{function.__name__} is no operator of torch's, so nothing can stand in for it")
        return function(*args, **kwargs)

    return call
