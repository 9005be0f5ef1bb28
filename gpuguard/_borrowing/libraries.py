"""Products and convolutions on the card: cuBLAS and cuDNN may have code for a card that torch has none for.

Each type is first tried against the CPU. A call that the library then refuses runs on the CPU, whose kernel also
raises the errors of a bad call.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from gpuguard._core.errors import GuardError

from .host_call import run_on_host
from .operators import Arguments, Operator, find_operator, tensors_in
from .transfers import HOST, upload

aten = torch.ops.aten

# A kernel that is served cannot be called any more, so these are left as torch has them.
WAY_TO_CUBLAS = "aten::baddbmm_"  # unlike addmm, it needs no kernel of torch's to copy its summand
WAYS_TO_CUDNN = ("aten::cudnn_convolution", "aten::cudnn_convolution_transpose")

PRODUCTS = {"mm": ("self", "mat2"), "bmm": ("self", "mat2"), "addmm": ("mat1", "mat2"), "baddbmm": ("batch1", "batch2")}
_TORCHS_OWN = "CompositeExplicitAutograd"  # the key of its convolutions, which pick a back end
_TRIED_PRODUCTS = ((1, 16, 32, 24), (1, 1, 7, 5), (3, 5, 7, 3))  # batch, rows, depth, columns
_GEOMETRY = {"stride": [1, 1], "padding": [1, 1], "dilation": [1, 1], "transposed": False, "output_padding": [0, 0]}


@contextlib.contextmanager
def _unless_refused() -> Iterator[None]:
    try:
        yield
    except (GuardError, torch.cuda.OutOfMemoryError):
        raise
    except RuntimeError:
        pass


def product(operator: Operator, arguments: Arguments) -> Tensor:
    left, right = (arguments[name] for name in PRODUCTS[operator.name])
    summand, out = arguments["self"] if "add" in operator.name else None, arguments.get("out")
    rank = 3 if "bmm" in operator.name else 2
    tensors = [tensor for tensor in (left, right, summand, out) if tensor is not None]
    shape = (*left.shape[:-1], *right.shape[-1:])
    is_ordinary = (
        left.dim() == right.dim() == rank
        and all((tensor.dtype, tensor.device) == (left.dtype, left.device) and tensor.numel() for tensor in tensors)
        and (out is None or out.shape == shape)
    )
    if is_ordinary and multiplies(left.device, left.dtype):
        with _unless_refused():
            result = left.new_empty(shape) if summand is None else left.new_empty(shape).copy_(summand)
            batches = (tensor if rank == 3 else tensor[None] for tensor in (result, left, right))
            beta = 0 if summand is None else arguments.get("beta", 1)
            aten.baddbmm_(*batches, beta=beta, alpha=arguments.get("alpha", 1))
            return result if out is None else out.copy_(result)  # type: ignore[no-any-return]
    return run_on_host(operator, arguments)  # type: ignore[no-any-return]


def convolution(operator: Operator, arguments: Arguments) -> object:
    """Forward or backward. For the back ends other than cuDNN, torch launches kernels of its own."""
    image, weight = arguments["input"], arguments["weight"]
    with _unless_refused():
        if _goes_to_cudnn(arguments) and convolves(image.device, image.dtype) and weight.dtype is image.dtype:
            return operator.call_kernel(_TORCHS_OWN, arguments)
    return run_on_host(operator, arguments)


def _goes_to_cudnn(arguments: Arguments) -> bool:
    if arguments["groups"] < 1:  # torch 2.1 would divide by it
        return False
    geometry = [arguments[name] for name in (*_GEOMETRY, "groups")]
    backend = torch._C._select_conv_backend(arguments["input"], arguments["weight"], arguments.get("bias"), *geometry)
    return backend.name.startswith("Cudnn") and arguments.get("cudnn_enabled", True)


@functools.cache
def multiplies(device: torch.device, dtype: torch.dtype) -> bool:
    if not (dtype.is_floating_point or dtype.is_complex) or dtype.itemsize < 2:
        return False
    if dtype is not torch.float32 and not multiplies(device, torch.float32):  # the way to cuBLAS is then served too
        return False
    return all(
        _agrees(
            lambda out, left, right: aten.baddbmm_(out, left, right, beta=2),
            [(batch, rows, columns), (batch, rows, depth), (batch, depth, columns)],
            device,
            dtype,
        )
        for batch, rows, depth, columns in _TRIED_PRODUCTS
    )


@functools.cache
def convolves(device: torch.device, dtype: torch.dtype) -> bool:
    def both_ways(image: Tensor, weight: Tensor, slope: Tensor) -> list[Tensor]:
        given = {"input": image, "weight": weight, **_GEOMETRY, "groups": 1}
        forward = {"bias": None, "benchmark": False, "deterministic": False, "cudnn_enabled": True, "allow_tf32": False}
        backward = {"grad_output": slope, "bias_sizes": None, "output_mask": [True, True, False]}
        return [
            find_operator("aten::_convolution").call_kernel(_TORCHS_OWN, given | forward),
            *find_operator("aten::convolution_backward").call_kernel(_TORCHS_OWN, given | backward)[:2],
        ]

    return dtype.is_floating_point and _agrees(both_ways, [(1, 4, 5, 5), (4, 4, 3, 3), (1, 4, 5, 5)], device, dtype)


def _agrees(
    function: Callable[..., object], shapes: list[tuple[int, ...]], device: torch.device, dtype: torch.dtype
) -> bool:
    """The values are small integers, whose sums are exact in every type."""
    counts = (torch.arange(torch.Size(shape).numel(), device=HOST).view(shape) for shape in shapes)
    inputs = [(count * count % 7 % 3 - 1).double() for count in counts]
    with _unless_refused():
        got = tensors_in(function(*(upload(tensor, device, dtype) for tensor in inputs)))
        pairs = zip(got, tensors_in(function(*inputs)), strict=True)
        return all((card.to(HOST) - host).abs().max() < 0.05 for card, host in pairs)
    return False
