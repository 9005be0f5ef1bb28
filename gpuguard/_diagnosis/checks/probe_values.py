"""What the doctor's probes share: comparing values with float64 arithmetic on the CPU, and exiting if they differ."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Function = Callable[..., Tensor]
_TOLERANCE = {torch.float32: 5e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}  # float32 products may use TF32

# `compare` shows each what it found, with its tolerance. The selftest compares that between runs.
observers: list[Callable[[list[Tensor], float], None]] = []


def _evaluate(function: Function, inputs: Sequence[Tensor], with_gradients: bool) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_(with_gradients) for tensor in inputs]
    result = function(*leaves)
    gradients = torch.autograd.grad(result, leaves, result.detach()) if with_gradients else ()
    return [tensor.detach().cpu().double() for tensor in (result, *gradients)]


def compare(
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
    for observe in observers:
        observe(found, _TOLERANCE[dtype])
    for got, want in zip(found, wanted, strict=True):
        error = relative_error(got, want)
        if not error <= _TOLERANCE[dtype]:
            raise SystemExit(f"error: the kernel ran, but gave wrong values ({dtype}, relative error {error:.2g})")


def relative_error(got: Tensor, want: Tensor) -> float:
    return ((got - want).abs().max() / want.abs().max()).item()


def row_energy(rows: Tensor) -> Tensor:
    return (rows * rows).sum(1)


def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return torch.softmax(query @ key.mT / query.shape[-1] ** 0.5, -1) @ value
