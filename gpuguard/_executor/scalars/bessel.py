"""Bessel functions of whole order, in float64. torch has only orders 0 and 1, with about seven digits."""

import math

import torch
from torch import Tensor

_ASYMPTOTIC_FROM = 25.0
_TERMS = 70  # J of a higher order is below 1e-23 for x up to 25
_EULER = 0.5772156649015329


def _asymptotic(order: int, x: Tensor) -> tuple[Tensor, Tensor]:
    """J and Y for large x, by Hankel's expansion."""
    term = torch.ones_like(x)
    sums = [term, torch.zeros_like(x)]
    for k in range(1, 24):
        term = term * ((4 * order**2 - (2 * k - 1) ** 2) / (8 * k)) / x
        sums[k % 2] = sums[k % 2] + term * (-1) ** (k // 2)
    cos, sin = x.cos() + x.sin(), x.sin() - x.cos()  # of x - pi/4, times the root of two
    cos, sin = (sin, -cos) if order else (cos, sin)
    (p, q), scale = sums, x.rsqrt() / math.sqrt(math.pi)
    j, y = (p * cos - q * sin) * scale, (p * sin + q * cos) * scale
    return j.masked_fill(x.isinf(), 0), y.masked_fill(x.isinf(), 0)


def _by_series(x: Tensor) -> list[Tensor]:
    """J0, J1, Y0 and Y1 for small x: Miller's downward recurrence for J, and Neumann's series for Y."""
    norm, even, odd, ratio = (torch.zeros_like(x) for _ in range(4))
    for k in range(_TERMS, 0, -1):  # each sum is kept as a multiple of J(k - 1)
        denominator = 2 * k - x * ratio
        ratio, half = x / denominator.masked_fill(denominator == 0, 1e-16), k // 2
        if k % 2 == 0:
            norm, even = norm + 2, even + (-1) ** half / half
        elif half:
            odd = odd + (-1) ** half * k / (half * (half + 1))
        norm, even, odd = norm * ratio, even * ratio, odd * ratio
    j0 = 1 / (1 + norm)
    j1, logarithm = j0 * ratio, x.log() + (_EULER - math.log(2))
    y0 = (logarithm - 2 * even) * j0 * (2 / math.pi)
    y1 = ((logarithm - 1) * j1 - j0 / x - odd * j0) * (2 / math.pi)
    return [j0, j1, y0, y1.masked_fill(x == 0, -math.inf)]


def _first_orders(x: Tensor) -> list[Tensor]:
    (j0, y0), (j1, y1) = _asymptotic(0, x), _asymptotic(1, x)
    pairs = zip(_by_series(x), (j0, j1, y0, y1), strict=True)
    return [torch.where(x < _ASYMPTOTIC_FROM, near, far) for near, far in pairs]


def j0(x: Tensor) -> Tensor:
    return _first_orders(x.abs())[0]


def j1(x: Tensor) -> Tensor:
    return _first_orders(x.abs())[1] * torch.ones_like(x).copysign(x)


def y0(x: Tensor) -> Tensor:
    return _first_orders(x)[2]


def y1(x: Tensor) -> Tensor:
    return _first_orders(x)[3]


def _upward(order: Tensor, x: Tensor, previous: Tensor, current: Tensor) -> Tensor:
    result = torch.where(order == 0, previous, current)
    for k in range(1, int(order.max())):
        previous, current = current, torch.where(current.isinf(), current, 2 * k / x * current - previous)
        result = torch.where(order == k + 1, current, result)
    return result


def jn(order: Tensor, x: Tensor) -> Tensor:
    """The recurrence is stable upwards as far as order x. Beyond it, ratios are found downwards."""
    size, most = x.abs(), max(int(order.max()), 0)
    turn = torch.minimum(order, size.nan_to_num(0).floor())
    result, ratio = _upward(turn, size, *_first_orders(size)[:2]), torch.zeros_like(size)
    for k in range(most + 20 + math.isqrt(40 * most), 0, -1):
        ratio = size / (2 * k - size * ratio)
        result = torch.where((turn < k) & (order >= k), result * ratio, result)
    return torch.where((x < 0) & (order % 2 == 1), -result, result).masked_fill(order < 0, math.nan)


def yn(order: Tensor, x: Tensor) -> Tensor:
    return _upward(order, x, *_first_orders(x)[2:]).masked_fill(order < 0, math.nan)
