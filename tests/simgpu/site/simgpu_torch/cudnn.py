"""cuDNN's convolutions, on a card that has none of torch's own kernels.

What torch's host code does around cuDNN is dispatched as it is there, and so fails as it would: making an operand
contiguous, adding the bias, and summing the bias's gradient.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from . import host_checks
from .ops import alias, bind, device_of, upload, widen

FORWARD_OPS = ("aten::cudnn_convolution", "aten::cudnn_convolution_transpose")
BACKWARD_OP = "aten::convolution_backward"
GEOMETRY = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
CUDNN_BACKENDS = (torch._C._ConvBackend.Cudnn, torch._C._ConvBackend.CudnnTranspose)


def layout_for(signal: Tensor, weight: Tensor) -> torch.memory_format:
    return torch._C._conv_determine_backend_memory_format(signal, weight, torch._C._ConvBackend.Cudnn)


def on_host(*tensors: Tensor) -> list[Tensor]:
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) > 1 or not tensors[0].is_floating_point():
        raise RuntimeError(f"cuDNN takes tensors of one floating point type, not {dtypes} (checked by simgpu)")
    return [widen(alias(tensor)) for tensor in tensors]


def forward(op: OpOverload, *args: Any, **kwargs: Any) -> Tensor:
    arguments = {"transposed": "transpose" in op.name(), "output_padding": [0], **bind(op, args, kwargs)}
    signal, weight, device = arguments["self"], arguments["weight"], device_of(op, arguments)
    layout = layout_for(signal, weight)
    operands = on_host(signal.contiguous(memory_format=layout), weight.contiguous(memory_format=layout))
    result = torch.convolution(*operands, None, *(arguments[name] for name in GEOMETRY))
    return upload(result.contiguous(memory_format=layout), device, signal.dtype)


def backward(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """torch's kernel reaches cuDNN without dispatching again, so all of it is replaced where it would choose cuDNN."""
    arguments = bind(op, args, kwargs)
    gradient, signal, weight = arguments["grad_output"], arguments["input"], arguments["weight"]
    geometry = [arguments[name] for name in GEOMETRY]
    if not signal.is_cuda or torch._C._select_conv_backend(signal, weight, None, *geometry) not in CUDNN_BACKENDS:
        return host_checks.call_cuda_kernel(op, arguments)
    device, layout = device_of(op, arguments), layout_for(signal, weight)
    wants_signal, wants_weight, wants_bias = arguments["output_mask"]
    operands = on_host(
        gradient.contiguous(memory_format=layout),
        signal.contiguous(memory_format=layout),
        weight.contiguous(memory_format=layout) if wants_signal else weight,
    )
    results = op(*operands, None, *geometry, [wants_signal, wants_weight, False])
    return (
        upload(results[0].contiguous(memory_format=layout), device, signal.dtype) if wants_signal else None,
        upload(results[1].contiguous(memory_format=layout), device, signal.dtype) if wants_weight else None,
        gradient.sum([0, *range(2, gradient.dim())]) if wants_bias else None,
    )
