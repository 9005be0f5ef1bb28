"""torchvision's operators, defined under their own names, so that scripted and saved models find them too."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpuguard._borrowing.operators import map_tensors
from gpuguard._core.dispatcher import Kernels
from gpuguard._core.ladder import Fault
from gpuguard._core.patches import Patches

from . import deformable, nms, regions

_REGIONS = "Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width"
_GEOMETRY = ", ".join(f"SymInt {name}_{axis}" for name in ("stride", "pad", "dilation") for axis in "hw")
_SCHEMAS: dict[Callable[..., Any], str] = {
    nms.nms: "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor",
    regions.roi_align: f"({_REGIONS}, int sampling_ratio, bool aligned) -> Tensor",
    regions.ps_roi_align: f"({_REGIONS}, int sampling_ratio) -> (Tensor, Tensor)",
    regions.roi_pool: f"({_REGIONS}) -> (Tensor, Tensor)",
    regions.ps_roi_pool: f"({_REGIONS}) -> (Tensor, Tensor)",
    deformable.deform_conv2d: "(Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias, "
    f"{_GEOMETRY}, SymInt groups, SymInt offset_groups, bool use_mask) -> Tensor",
}
_definitions: list[Any] = []  # they outlast the guard, since torchvision registers more for them


def define(fault: Fault, how: str, patches: Patches) -> bool:
    """False: the program has supplied one of them itself, and keeps its own way round."""
    if any(hasattr(torch.ops.torchvision, function.__name__) for function in _SCHEMAS):
        return False
    library, kernels = torch.library.Library("torchvision", "FRAGMENT"), Kernels()
    _definitions.append(library)
    patches.on_undo(kernels.remove)
    for function, schema in _SCHEMAS.items():
        library.define(function.__name__ + schema)
        # Above autograd too, which then differentiates the torch operators inside.
        for key in ("CPU", "CUDA", *(() if function is nms.nms else ("AutogradCPU", "AutogradCUDA"))):
            kernels.register(f"torchvision::{function.__name__}", key, functools.partial(_run, function, fault, how))
    library.define("qnms" + _SCHEMAS[nms.nms])  # later releases describe this one too; it is for quantised models
    return True


def _run(function: Callable[..., Any], fault: Fault, how: str, first: Tensor, *others: Any) -> Any:
    """Half precision is computed in float32. Only autocast lets the types differ, as in torchvision's own."""
    fault.record_fallback(how)
    floats = [each for each in (first, *others) if isinstance(each, Tensor) and each.numel()]
    if any(each.device != first.device for each in floats):
        raise RuntimeError(f"{function.__name__}: expected all tensors to be on the same device")
    is_cast = torch.is_autocast_enabled() if first.is_cuda else torch.is_autocast_cpu_enabled()
    if not is_cast and function is not nms.nms and any(each.dtype != first.dtype for each in floats):
        raise RuntimeError(
            f"{function.__name__}: expected all tensors to have the same type as the input, {first.dtype}"
        )
    if not first.is_floating_point():
        raise NotImplementedError(f"\"{function.__name__}\" not implemented for '{first.dtype}'")
    wide = torch.promote_types(first.dtype, torch.float32)
    with torch._C._DisableAutocast():
        result = function(
            *map_tensors(lambda each: each.to(wide) if each.dtype != torch.float64 else each, (first, *others))
        )
    narrowed = map_tensors(lambda each: each.to(first.dtype) if each.is_floating_point() else each, result)
    return tuple(narrowed) if isinstance(result, tuple) else narrowed
