"""Like the fused kernels, the fallback has no second derivative, and must say so rather than count it as zero.

`once_differentiable` says so only if the incoming gradient itself requires one, which in a gradient penalty it may not.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor


class _Final(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> NoReturn:
        raise RuntimeError("Cannot differentiate twice through attention: only torch's math backend allows that")


def final(gradients: Sequence[Tensor | None], *sources: Tensor | None) -> Sequence[Tensor | None]:
    """For a backward pass to return. `sources` are the tensors that the gradients were computed from."""
    if not torch.is_grad_enabled():  # it is on under create_graph
        return gradients
    return [None if gradient is None else _Final.apply(gradient, *sources) for gradient in gradients]


@contextlib.contextmanager
def own_autograd() -> Iterator[None]:
    """For a small graph of our own, inside an operator or a backward pass.

    Leaving inference mode turns autograd's dispatch keys back on. No checkpoint outside may see what is saved.
    """
    detach = Tensor.detach
    with torch.inference_mode(False), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(detach, detach):
        yield
