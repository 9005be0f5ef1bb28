"""torch's own operators, for a card whose tensors borrow the CPU's kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gpuguard._diagnosis.checks.probe_values import compare


def _changes_from_training(batch: Tensor, *initial: Tensor) -> Tensor:
    """What two steps write in place: the weights' changes, and a norm's running statistics."""
    weights = [each.clone().requires_grad_() for each in initial]
    means, variances = batch.new_zeros(2, len(weights[0]))
    labels = torch.arange(len(batch), device=batch.device) % len(weights[1])
    optimizer = torch.optim.AdamW(weights, lr=0.5, eps=0.1)  # a small epsilon would magnify the noise in a gradient
    for _ in range(2):
        optimizer.zero_grad()
        hidden = F.batch_norm(F.linear(batch, weights[0] / 4), means, variances, training=True)
        F.cross_entropy(F.linear(hidden.tanh(), weights[1]), labels).backward()
        optimizer.step()
    changes = [(trained - first).flatten() for trained, first in zip(weights, initial, strict=True)]
    return torch.cat([*changes, means, variances])


def training(device: str) -> None:
    step = _changes_from_training
    compare(step, step, [(32, 16), (24, 16), (8, 24)], device, with_gradients=False)


def _scaled_norm(rows: Tensor) -> Tensor:
    """The rows are so long that a sum in half precision would stall."""
    return F.gelu(F.layer_norm(rows, rows.shape[1:])) * rows.abs().mean(1, keepdim=True)


def half_precision(device: str) -> None:
    for dtype in (torch.float16, torch.bfloat16):
        compare(_scaled_norm, _scaled_norm, [(4, 8192)], device, dtype)


def _two_products(batch: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.linear(batch, weight, bias) @ batch.mT / 256


def product(device: str) -> None:
    for dtype in (torch.float32, torch.float16):
        compare(_two_products, _two_products, [(3, 20, 64), (64, 64), (64,)], device, dtype)


def _convolve(image: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.conv2d(image, weight, bias, stride=2, padding=1) / 8


def convolution(device: str) -> None:
    for dtype in (torch.float32, torch.float16):
        compare(_convolve, _convolve, [(2, 8, 15, 15), (16, 8, 3, 3), (16,)], device, dtype)
