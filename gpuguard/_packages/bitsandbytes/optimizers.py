"""The steps of bitsandbytes' optimizers, with the arguments, the order and the rounding of the native ones."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpuguard._compat.toolkits import Release
from gpuguard._core.ladder import CannotApply

from .blocks import in_blocks, nearest
from .memory import Address, at, pieces, scaled

_BLOCK = 256
_TWO_MOMENTS = ("adam", "ademamix")
_LION_DECOUPLES_FROM = Release(0, 50)  # its 32-bit step used to add the decay to the gradient


class _Settings(NamedTuple):
    rule: str
    beta1: float
    beta2: float
    beta3: float
    alpha: float
    eps: float
    step: int
    lr: float
    decay: float

    def advance(self, states: list[Tensor], gradient: Tensor) -> tuple[list[Tensor], Tensor]:
        """The next states, and the direction of the step. The states are the first, the second and the slow one."""
        first = states[0]
        if self.rule == "momentum":
            first = gradient if self.step == 1 else first * self.beta1 + gradient
            return [first], first
        if self.rule == "lion":
            return [_mixed(first, gradient, self.beta2)], _mixed(first, gradient, self.beta1).sign()
        if self.rule not in _TWO_MOMENTS:
            first = (
                first + gradient.square() if self.rule == "adagrad" else _mixed(first, gradient.square(), self.beta1)
            )
            return [first], gradient / (first.sqrt() + self.eps)
        first, second = _mixed(first, gradient, self.beta1), _mixed(states[1], gradient.square(), self.beta2)
        slow = [_mixed(state, gradient, self.beta3) for state in states[2:]]
        mean = sum((self.alpha * state for state in slow), first / (1 - self.beta1**self.step))
        return [first, second, *slow], mean / (second.sqrt() / math.sqrt(1 - self.beta2**self.step) + self.eps)

    def moved(self, weights: Tensor, direction: Tensor, *, decays_first: bool) -> Tensor:
        """Each change is rounded to the weights' type."""
        kept = 1 - self.lr * self.decay if self.decay > 0 else 1
        if decays_first:
            weights = weights * kept
        weights = (weights.float() - self.lr * direction).to(weights.dtype)
        return weights * kept if self.rule in _TWO_MOMENTS else weights


def _mixed(old: Tensor, new: Tensor, beta: float) -> Tensor:
    return old * beta + new * (1 - beta)


def _states(rule: str, first: Address, second: Address, count: int, dtype: torch.dtype) -> list[Tensor]:
    """AdEMAMix keeps its slow state behind the first."""
    front, *slow = at(first, count * (2 if rule == "ademamix" else 1), dtype).split(count)
    return [front, at(second, count, dtype), *slow] if rule in _TWO_MOMENTS else [front]


def step_32bit(*arguments: Any, rule: str, dtype: torch.dtype, release: Release) -> None:
    gradient, weight, first, second, norm, most_norm, weight_norm, *betas_to_eps = arguments[:12]
    decay, step, lr, gradient_scale, skips_zeros, count = arguments[12:]
    settings = _Settings._make((rule, *betas_to_eps, step, lr, decay))
    if most_norm > 0 and rule not in ("adam", "momentum"):
        raise CannotApply(f"max_unorm with {rule}")
    gradients, weights = at(gradient, count, dtype), at(weight, count, dtype)
    states = _states(rule, first, second, count, torch.float32)
    decays_first = rule == "lion" and release >= _LION_DECOUPLES_FROM

    def advance(piece: slice, decay: float) -> tuple[Tensor, list[Tensor], Tensor]:
        values = (gradients[piece] * gradient_scale).float()
        if decay > 0 and rule not in _TWO_MOMENTS and not decays_first:
            values = (values + weights[piece].float() * decay).to(dtype).float()
        return values, *settings.advance([state[piece].to(values.device) for state in states], values)

    share: Tensor | float = 1.0
    if most_norm > 0:  # LAMB and LARS limit the step by the weights' norm
        total = at(norm, 1).copy_(torch.stack([advance(piece, 0)[2].square().sum() for piece in pieces(count)]).sum())
        limit = most_norm * weight_norm + (settings.eps if rule == "momentum" else 0)
        share = torch.where(total.sqrt() > limit, limit / total.sqrt(), 1)
    for piece in pieces(count):
        values, advanced, direction = advance(piece, decay)
        changed = (settings.moved(weights[piece], direction * share, decays_first=decays_first), *advanced)
        for old, new in zip((weights, *states), changed, strict=True):
            is_skipping = skips_zeros and rule != "ademamix"
            old[piece] = torch.where(values == 0, old[piece].to(values.device), new) if is_skipping else new


def step_8bit(*arguments: Any, rule: str, dtype: torch.dtype, release: Release) -> None:
    weight, gradient, first, second, *betas_to_lr = arguments[:11]
    signed, unsigned, first_scales, second_scales, decay, gradient_scale, skips_zeros, count = arguments[11:]
    settings = _Settings._make((rule, *betas_to_lr, decay))
    if (skips_zeros and rule not in _TWO_MOMENTS) or (rule == "ademamix" and count % _BLOCK):
        raise CannotApply(f"the native 8-bit step of {rule} has no defined result here")
    gradients, weights = at(gradient, count, dtype), at(weight, count, dtype)
    codes = _states(rule, first, second, count, torch.uint8)
    scales = _states(rule, first_scales, second_scales, -(count // -_BLOCK), torch.float32)
    tables = [at(table, 256) for table in (signed, unsigned, signed)[: len(codes)]]
    for piece in pieces(count):
        kept = [
            _Kept(each[piece], scale[scaled(piece, _BLOCK)], table)
            for each, scale, table in zip(codes, scales, tables, strict=True)
        ]
        raw = gradients[piece].float()
        values = raw * gradient_scale
        if decay > 0 and rule not in (*_TWO_MOMENTS, "lion"):
            values = values + weights[piece].float() * decay
        states, direction = settings.advance([each.read() for each in kept], values)
        if rule in ("rmsprop", "adagrad"):  # here the kernel takes the gradient as it came
            direction = raw / (states[0].sqrt() + settings.eps)
        moved = settings.moved(weights[piece], direction, decays_first=rule == "lion")
        if rule in _TWO_MOMENTS:  # a gradient that is not finite clears its states, and moves nothing
            is_finite = raw.isfinite()
            moved, states = torch.where(is_finite, moved, weights[piece]), [each.where(is_finite, 0) for each in states]
        weights[piece] = moved
        for position, (each, state) in enumerate(zip(kept, states, strict=True)):
            each.write(state, keeps_sign=position != 1)


class _Kept(NamedTuple):
    """A piece of one 8-bit state."""

    codes: Tensor
    scales: Tensor
    table: Tensor

    def read(self) -> Tensor:
        unit = self.table.index_select(0, self.codes.to(self.table.device).int())
        return (in_blocks(unit, _BLOCK) * self.scales[:, None]).view(-1)[: len(unit)]

    def write(self, values: Tensor, *, keeps_sign: bool) -> None:
        """With `keeps_sign`, a small negative value does not round to zero."""
        blocks = in_blocks(values, _BLOCK)
        self.scales.copy_(blocks.abs().amax(1))
        codes = nearest((blocks / self.scales[:, None]).view(-1)[: len(values)].nan_to_num(), self.table)
        if keeps_sign:
            codes -= ((values < 0) & (self.table.index_select(0, codes) >= 0)).int()
        self.codes.copy_(codes.to(torch.uint8))
