"""torch's fp8 and grouped products, computed on the card in a type that it has. One weight is widened at a time."""

import itertools
import re
from typing import Any

import torch
from torch import Tensor

from gpuguard._borrowing.loan import as_native_kernel
from gpuguard._borrowing.operators import Arguments, Operator, find_operator, map_tensors, tensors_in
from gpuguard._core import policy
from gpuguard._core.dispatcher import kernel_after_backend_select
from gpuguard._core.ladder import CannotApply, Detour, Fault
from gpuguard._core.record import Diagnosis
from gpuguard._core.state import BoundedCache
from gpuguard._diagnosis.catalogue import describe
from gpuguard._machine.gpus import name_gpu
from gpuguard._recovery import recover

from . import SITE

_LACKS_PRODUCT = re.compile(r"is only supported on CUDA devices with compute capability")
_HOW = "fell back to ordinary products on the card, with one weight widened at a time"
_GIVES_FLOAT32 = "dtype" in torch.ops.aten.mm.overloads()  # a half-precision product whose sums are not rounded
_BY_TENSOR_OR_ROW = ([0], [1])  # the recipes of F.scaled_mm
_faults: BoundedCache[tuple[str, torch.device], Fault] = BoundedCache()


def call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    operator = find_operator(name)
    arguments = operator.bind(args, kwargs)
    tensors = [tensor for value in arguments.values() for tensor in tensors_in(value)]
    place, step = (
        (name, args[0].device),
        Detour("fallback", _HOW, lambda: as_native_kernel(_product, operator, arguments)),
    )
    if (known := _faults.get(place)) and policy.is_guarded(SITE):
        return known.work_around(step)
    try:
        return kernel_after_backend_select(operator.op, tensors)(**arguments)
    except RuntimeError as error:
        where = f"torch.{operator.name}"
        return recover(error, SITE, where, step, diagnose=lambda _: _diagnose(_, *place), memory=(_faults, place))


def _diagnose(error: Exception, name: str, device: torch.device) -> Diagnosis | None:
    if device.type != "cuda" or not _LACKS_PRODUCT.search(str(error)):
        return None
    major, minor = torch.cuda.get_device_capability(device)
    card = name_gpu(major * 10 + minor)
    if "grouped" in name:
        fix = "Upgrade torch: from 2.9 it has one for every card."
        return describe("dtype-unsupported-on-gpu", summary=f"This torch has no grouped product for {card}.", fix=fix)
    fix = "Turn off the application's fp8 arithmetic. The weights can still be stored in fp8."
    return describe("dtype-unsupported-on-gpu", summary=f"{card} has no fp8 products.", fix=fix, feature="float8")


def _product(operator: Operator, arguments: Arguments) -> Tensor:
    """The operator's meta kernel makes the checks of a card that has it, and lays out the result."""
    given = {name: value for name, value in arguments.items() if name != "out"}
    devices = {tensor.device for value in arguments.values() for tensor in tensors_in(value)}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {sorted(map(str, devices))}")
    like = getattr(torch.ops.aten, operator.name).default(
        **{name: map_tensors(_meta, each) for name, each in given.items()}
    )
    result = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=devices.pop())
    (_grouped if "grouped" in operator.name else _scaled)(given, result)
    return arguments["out"].resize_(result.shape).copy_(result) if "out" in arguments else result


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _scaled(given: Arguments, out: Tensor) -> None:
    left, right, bias = given["self"], given["mat2"], given.get("bias")
    scales = [*tensors_in(given["scale_a"]), *tensors_in(given["scale_b"])]
    shapes = ((len(left), 1), (1, right.shape[1]))
    are_plain = len(scales) == 2 and all(
        scale.dtype == torch.float32 and (scale.numel() == 1 or scale.shape == shape)
        for scale, shape in zip(scales, shapes, strict=True)
    )
    if not are_plain or any(given.get(name, [0]) not in _BY_TENSOR_OR_ROW for name in ("recipe_a", "recipe_b")):
        raise CannotApply("only scales for a whole tensor or for each row are served")
    if out.element_size() == 1 and given.get("scale_result") is not None:
        raise CannotApply("a scale for an fp8 result is not served")
    if _GIVES_FLOAT32:  # float16 holds every fp8 value
        sums = torch.ops.aten.mm.dtype(left.half(), right.half(), torch.float32)
    else:
        sums = left.float() @ right.float()
    if all(scale.numel() == 1 for scale in scales):
        scales = [scales[0].reshape(()) * scales[1].reshape(())]
    for scale in scales[1:]:
        sums *= scale
    if out.element_size() == 1:  # a card saturates, where a cast would give NaN
        limit = torch.finfo(out.dtype).max
        out.copy_((sums * scales[0] + (0 if bias is None else bias)).clamp_(-limit, limit))
    elif bias is None:
        torch.mul(sums, scales[0], out=out)
    else:
        torch.addcmul(bias, sums, scales[0], out=out)


def _grouped(given: Arguments, out: Tensor) -> None:
    """The offsets cut the operand of two dimensions; where both have two, they cut the sum."""
    left, right, ends = given["self"], given["mat2"], given.get("offs")
    edges = [0, *(range(1, len(left) + 1) if ends is None else ends.tolist())]
    limit = right.shape[1] if left.dim() == 3 else left.shape[right.dim() == 2]
    if ends is not None and (edges != sorted(edges) or edges[-1] > limit):
        raise RuntimeError(f"the offsets must ascend, and be at most {limit}")
    is_native = torch.cuda.get_device_capability(out.device)[0] >= 8 or left.dtype != torch.bfloat16
    dtype = left.dtype if is_native and left.dtype == out.dtype else torch.float32
    out.zero_()
    for group, cut in enumerate(itertools.starmap(slice, itertools.pairwise(edges))):
        if left.dim() == right.dim():
            target, first, second = (
                out[group],
                *((left[group], right[group]) if left.dim() == 3 else (left[:, cut], right[cut])),
            )
        elif left.dim() == 2:
            target, first, second = out[cut], left[cut], right[group]
        else:
            target, first, second = out[:, cut], left[group], right[:, cut]
        target.copy_(first.to(dtype) @ second.to(dtype))
