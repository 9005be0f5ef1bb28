"""The probes' work. Each compares its values with plain float64 arithmetic on the CPU, and exits if they differ.

A vector addition proves nothing: it also works on a Triton that aborts on the first reduction.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Function = Callable[..., Tensor]
_TOLERANCE = {torch.float32: 5e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}  # float32 products may use TF32


def _evaluate(function: Function, inputs: Sequence[Tensor], with_gradients: bool) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_(with_gradients) for tensor in inputs]
    result = function(*leaves)
    gradients = torch.autograd.grad(result, leaves, result.detach()) if with_gradients else ()
    return [tensor.detach().cpu().double() for tensor in (result, *gradients)]


def _compare(
    function: Function,
    reference: Function,
    shapes: Sequence[tuple[int, ...]],
    device: str,
    dtype: torch.dtype = torch.float32,
    *,
    with_gradients: bool = True,
) -> None:
    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    found = _evaluate(function, [tensor.to(device) for tensor in inputs], with_gradients)
    wanted = _evaluate(reference, [tensor.double() for tensor in inputs], with_gradients)
    for got, want in zip(found, wanted, strict=True):
        error = ((got - want).abs().max() / want.abs().max()).item()
        if not error <= _TOLERANCE[dtype]:
            raise SystemExit(f"error: the kernel ran, but gave wrong values ({dtype}, relative error {error:.2g})")


def _row_energy(rows: Tensor) -> Tensor:
    return (rows * rows).sum(1)


def eager_reduction(device: str) -> None:
    _compare(_row_energy, _row_energy, [(8, 256)], device)


def compiled_step(device: str) -> None:
    def loss(batch: Tensor, weight: Tensor) -> Tensor:
        return _row_energy(torch.tanh(batch @ weight / 8))

    _compare(torch.compile(loss), loss, [(16, 64), (64, 32)], device)


def triton_reduction(device: str) -> None:
    from .triton_kernels import row_energy

    def launch(rows: Tensor) -> Tensor:
        energy = rows.new_full((len(rows),), torch.nan)
        row_energy[(len(rows),)](rows, energy, rows.shape[1])
        return energy

    _compare(launch, _row_energy, [(8, 256)], device, with_gradients=False)


def triton_dot(device: str) -> None:
    from .triton_kernels import square_product

    def launch(left: Tensor, right: Tensor) -> Tensor:
        product = torch.full_like(left, torch.nan, dtype=torch.float32)
        square_product[(1,)](left, right, product, len(left))
        return product

    _compare(launch, torch.matmul, [(32, 32)] * 2, device, torch.float16, with_gradients=False)


def _attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return torch.softmax(query @ key.mT / query.shape[-1] ** 0.5, -1) @ value


def sdpa_attention(device: str) -> None:
    for dtype in (torch.float16, torch.bfloat16) if device == "cuda" else (torch.float32,):
        _compare(torch.nn.functional.scaled_dot_product_attention, _attention, [(1, 2, 64, 64)] * 3, device, dtype)


def xformers_attention(device: str) -> None:
    import xformers.ops

    _compare(xformers.ops.memory_efficient_attention, _attention, [(2, 64, 64)] * 3, device, torch.float16)
