"""Operators of loss scaling and fused optimizers, which before torch 2.4 have a kernel only for CUDA."""

from typing import Any

import torch
from torch import Tensor


def unscale(gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    for gradient in gradients:
        if not gradient.isfinite().all():
            found_inf.fill_(1)
        gradient.mul_(inverse_scale.item())


def update_scale(
    scale: Tensor, successes: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    if found_inf.item():
        scale.mul_(backoff)
        successes.zero_()
    elif successes.add_(1).item() == interval:
        successes.zero_()
        if (scale * growth).isfinite().all():
            scale.mul_(growth)
    return scale


def adam(*lists: list[Tensor], is_decoupled: bool, **options: Any) -> None:
    weights, gradients, means, squares, peaks, steps = lists
    lr, beta1, beta2, decay = (float(options[name]) for name in ("lr", "beta1", "beta2", "weight_decay"))
    if options.get("found_inf") is not None and options["found_inf"].item():
        return
    for index, (stored, gradient, step) in enumerate(zip(weights, gradients, steps, strict=True)):
        if options.get("grad_scale") is not None:
            gradient.div_(options["grad_scale"].item())
        wide = torch.promote_types(stored.dtype, torch.float32)
        weight, slope = stored.to(wide), gradient.to(wide) * (-1 if options["maximize"] else 1)
        weight, slope = (weight * (1 - lr * decay), slope) if is_decoupled else (weight, slope + decay * weight)
        mean = means[index].to(wide).lerp(slope, 1 - beta1)
        square = squares[index].to(wide).lerp(slope * slope, 1 - beta2)
        means[index].copy_(mean)
        squares[index].copy_(square)
        if options["amsgrad"]:
            square = torch.maximum(peaks[index].to(wide), square)
            peaks[index].copy_(square)
        spread = (square / (1 - beta2 ** step.item())).sqrt() + options["eps"]
        stored.copy_(weight - lr / (1 - beta1 ** step.item()) * mean / spread)
