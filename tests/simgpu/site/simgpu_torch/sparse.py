"""Sparse tensors. Most of their ops work on the dense tensors inside them; those with own kernels run on CPU copies."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from . import graphs, host_checks
from .ops import bind, device_of, map_tensors, require_kernel_image, rewrap_numbers, schema_of, tensors_in, upload

PRODUCTS = re.compile(
    r"aten::(mm|mv|bmm|addmm_?|addmv|baddbmm|hspmm|sspaddmm|_sparse_sparse_matmul|sparse_sampled_addmm)\b"
)
OTHERS = re.compile(
    r"aten::((add|sub|mul)_?|sum|index_select|_coalesce|_to_dense|_to_sparse\w*|sparse_mask|triangular_solve"
    r"|_sparse_(mask_projection|sum_backward|csr_sum|csr_prod|(log_)?softmax\w*))\b"
)


def ops_with_own_kernels() -> Iterator[tuple[str, str]]:
    for key in ("SparseCUDA", "SparseCsrCUDA"):
        for name in torch._C._dispatch_get_registrations_for_dispatch_key(key):
            if PRODUCTS.match(name) or OTHERS.match(name):
                yield name, key


def overwrite(target: Tensor, value: Tensor) -> None:
    on_card = value.to(target.device)
    if target.layout == torch.strided:
        target.resize_(value.shape)
    elif not target.is_sparse:  # a compressed tensor is copied only into one with as many elements
        target.resize_as_sparse_(on_card)
    target.copy_(on_card)


def compute(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    if host_checks.dry_run.is_on:
        raise host_checks.NeedsValues
    if graphs.is_capturing():
        raise NotImplementedError(f"simgpu cannot compute the sparse {op.name()} in a CUDA graph")
    schema, arguments = schema_of(op), rewrap_numbers(op, bind(op, args, kwargs))
    device = device_of(op, arguments)
    require_kernel_image(device.index)
    operand = tensors_in(list(arguments.values()))[0]
    if PRODUCTS.match(op.name()) and not (operand.is_floating_point() or operand.is_complex()):
        raise RuntimeError(f"cuSPARSE has no product of {operand.dtype} (checked by simgpu for {op.name()})")
    copies = {id(tensor): tensor.cpu() for tensor in tensors_in(list(arguments.values()))}
    host = {name: map_tensors(lambda tensor: copies[id(tensor)], value) for name, value in arguments.items()}
    result = op._op(**host)
    for name in schema.written:
        overwrite(arguments[name], host[name])

    def returned(argument: str | None, value: Any) -> Any:
        return arguments[argument] if argument else map_tensors(lambda tensor: upload(tensor, device, None), value)

    return (
        tuple(map(returned, schema.returns, result)) if len(schema.returns) > 1 else returned(*schema.returns, result)
    )
