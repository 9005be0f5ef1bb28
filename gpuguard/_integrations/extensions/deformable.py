"""Deformable attention, as detection libraries copy it: an autograd function, with a torch version beside it.

Where its kernel was not built the function raises. Where that lacks the card, it prints so and returns zeros.
"""

from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from gpuguard._core import policy
from gpuguard._core.dynamo import untraced
from gpuguard._core.ladder import CannotApply, Detour, Fault
from gpuguard._core.patches import Patches

from . import SITE
from .library import Extension

_HOW = "deformable attention runs as the library's own torch version, on the card"


def serve(module: ModuleType, compiled: object, package: str, patches: Patches, unloaded: Fault | None = None) -> None:
    """`compiled` is the module of kernels that it has imported, if it could."""
    file = getattr(compiled, "__file__", None) if unloaded is None else None
    extension = Extension(Path(file or f"{package}'s compiled part"), package)
    function, in_torch = module.MultiScaleDeformableAttnFunction, module.multi_scale_deformable_attn_pytorch
    if extension.is_suspect or SITE in policy.settings.forced:
        patches.add(function, "apply", staticmethod(_guard(function.apply, in_torch, extension, unloaded)))


def _guard(
    apply: Callable[..., Any], in_torch: Callable[..., Any], extension: Extension, unloaded: Fault | None
) -> Any:
    @untraced
    def guarded(*args: Any, **kwargs: Any) -> Any:
        fault = None
        if len(args) >= 5 and isinstance(args[0], Tensor) and args[0].is_cuda and policy.is_guarded(SITE):
            fault = extension.rehearsal if policy.is_forced(SITE) else unloaded or extension.fault_on(args[0].device)
        if fault is None:
            return apply(*args, **kwargs)
        return fault.work_around(Detour("fallback", _HOW, lambda: _attend(in_torch, *args[:5])))

    return guarded


def _attend(in_torch: Callable[..., Any], value: Tensor, shapes: Tensor, starts: Tensor, *samples: Tensor) -> Any:
    """The torch version takes the levels to lie end to end, and does not cast the places and the weights."""
    sizes = shapes.prod(1)
    if not torch.equal(starts.long(), sizes.cumsum(0) - sizes):
        raise CannotApply("the levels do not lie end to end, as the library's torch version assumes")
    with torch._C._DisableAutocast():
        return in_torch(value, shapes, *(each.type_as(value) for each in samples))
