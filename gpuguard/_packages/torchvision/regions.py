"""Pooling over regions of interest, with the values and gradients of torchvision's kernels.

Each bin reads some rows and some columns, its taps. Regions that need equally many are gathered together.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

_VALUES_AT_ONCE = 1 << 24
_Pooled = tuple[Tensor, Tensor]


class _Taps(NamedTuple):
    """Along one axis, as [region, bin, tap]."""

    pixel: Tensor
    weight: Tensor
    is_used: Tensor


class _Axis(NamedTuple):
    needs: Tensor  # for each region, a number of taps or of samples
    taps: Callable[[Tensor, int], _Taps]  # for some regions, and what they need


def roi_align(image: Tensor, rois: Tensor, scale: float, high: int, wide: int, samples: int, aligned: bool) -> Tensor:
    axes = _axes(image, rois, (high, wide), partial(_sampled, scale=scale, samples=samples, aligned=aligned))
    return _pool(image, rois, axes, (high, wide), _weighted_sum, by_position=False)[0]


def ps_roi_align(image: Tensor, rois: Tensor, scale: float, high: int, wide: int, samples: int) -> _Pooled:
    axes = _axes(image, rois, (high, wide), partial(_sampled, scale=scale, samples=samples, aligned=True))
    out, channels = _pool(image, rois, axes, (high, wide), _weighted_sum, by_position=True)
    is_empty = (axes[0].needs * axes[1].needs == 0).view(-1, 1, 1, 1)  # the kernel then divides by no samples
    return out.masked_fill(is_empty, torch.nan), channels


def roi_pool(image: Tensor, rois: Tensor, scale: float, high: int, wide: int) -> _Pooled:
    def largest(values: Tensor, rows: _Taps, columns: _Taps) -> _Pooled:
        is_used = _across(rows.is_used, columns.is_used, torch.logical_and)
        best, tap = values.masked_fill(~is_used | values.isnan(), -torch.inf).max(3)
        places = _across(rows.pixel * image.shape[3], columns.pixel, torch.add).expand(values.shape)
        has_any = is_used.any(3)
        return best.masked_fill(~has_any, 0), places.gather(3, tap.unsqueeze(3)).squeeze(3).masked_fill(~has_any, -1)

    axes = _axes(image, rois, (high, wide), partial(_whole_pixels, scale=scale, includes_end=True))
    return _pool(image, rois, axes, (high, wide), largest, by_position=False)


def ps_roi_pool(image: Tensor, rois: Tensor, scale: float, high: int, wide: int) -> _Pooled:
    axes = _axes(image, rois, (high, wide), partial(_whole_pixels, scale=scale, includes_end=False))
    return _pool(image, rois, axes, (high, wide), _weighted_sum, by_position=True)


def _axes(image: Tensor, rois: Tensor, bins: tuple[int, int], make: Callable[..., _Axis]) -> tuple[_Axis, _Axis]:
    if image.dim() != 4 or rois.dim() != 2 or rois.shape[1] != 5:
        raise RuntimeError("the input must have the shape [N, C, H, W], and rois must have shape as Tensor[K, 5]")
    _, left, top, right, bottom = rois.detach().unbind(1)
    return make(top, bottom, bins[0], image.shape[2]), make(left, right, bins[1], image.shape[3])


def _sampled(start: Tensor, end: Tensor, bins: int, size: int, scale: float, samples: int, aligned: bool) -> _Axis:
    """Evenly spaced samples in each bin, each between two pixels."""
    start, end = start * scale - 0.5 * aligned, end * scale - 0.5 * aligned
    step = _divided(end - start if aligned else (end - start).clamp(1), bins)

    def taps(chosen: Tensor, count: int) -> _Taps:
        first, length = start[chosen, None, None], step[chosen, None, None]
        within = _divided((_counting(max(count, 1), start) + 0.5) * length, max(count, 1))
        at = first + _counting(bins, start)[:, None] * length + within
        is_used = (at >= -1) & (at <= size) & (count > 0)
        at = at.nan_to_num().clamp(0, size - 1)
        below, share = at.long(), at - at.floor()
        index = torch.cat([below, (below + 1).clamp(max=size - 1)], 2)
        return _Taps(index, torch.cat([1 - share, share], 2) / max(count, 1), is_used.repeat(1, 1, 2))

    return _Axis((torch.full_like(step, samples) if samples > 0 else step.ceil().nan_to_num().clamp(0)).long(), taps)


def _whole_pixels(start: Tensor, end: Tensor, bins: int, size: int, scale: float, *, includes_end: bool) -> _Axis:
    """The pixels that each bin touches. Where the end is not included, the kernel also leaves out the last pixel."""
    start, end = (_rounded(each * scale) for each in (start, end))
    edges = _counting(bins + 1, start) * _divided((end - start + includes_end).clamp(1), bins)[:, None]
    low, high = (
        (each + start[:, None]).clamp(0, size if includes_end else size - 1).long()
        for each in (edges[:, :-1].floor(), edges[:, 1:].ceil())
    )

    def taps(chosen: Tensor, count: int) -> _Taps:
        index = low[chosen, :, None] + torch.arange(max(count, 1), device=low.device)
        weight = 1 / (high - low)[chosen, :, None].clamp(1).to(start.dtype)
        return _Taps(index.clamp(max=size - 1), weight.expand(index.shape), index < high[chosen, :, None])

    return _Axis((high - low).amax(1), taps)


def _divided(values: Tensor, divisor: int) -> Tensor:
    """On a card torch would multiply by a number's reciprocal, which can move a bin's edge by a pixel."""
    return values / values.new_full((), divisor)


def _rounded(values: Tensor) -> Tensor:
    """Halves go away from zero, as in C."""
    return values.trunc() + values.sign() * (values.frac().abs() >= 0.5)


def _counting(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=like.dtype, device=like.device)


def _across(rows: Tensor, columns: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """As [region, bin of rows, bin of columns, pair of taps, 1]."""
    return combine(rows[:, :, None, :, None], columns[:, None, :, None, :]).flatten(3).unsqueeze(4)


def _weighted_sum(values: Tensor, rows: _Taps, columns: _Taps) -> tuple[Tensor, None]:
    used = values.masked_fill(~_across(rows.is_used, columns.is_used, torch.logical_and), 0)
    return (used * _across(rows.weight, columns.weight, torch.mul)).sum(3), None


def _pool(
    image: Tensor,
    rois: Tensor,
    axes: tuple[_Axis, _Axis],
    bins: tuple[int, int],
    reduce: Callable[[Tensor, _Taps, _Taps], tuple[Tensor, Tensor | None]],
    *,
    by_position: bool,
) -> _Pooled:
    """With `by_position`, each bin has channels of its own. The second result holds those, or what `reduce` gives."""
    batch, channels, height, width = image.shape
    planes = bins[0] * bins[1] if by_position else 1
    if channels % planes:
        raise RuntimeError("input channels must be a multiple of pooling height * pooling width")
    channels //= planes
    pixels = image.reshape(batch, channels, planes * height * width).mT.flatten(0, 1).contiguous()
    plane = torch.arange(planes, device=image.device).view(*(bins if by_position else (1, 1)), 1, 1)
    nothing = pixels[:0].reshape(0, *bins, channels)
    order, results, details = [rois.new_empty(0, dtype=torch.long)], [nothing], [nothing.detach().long()]
    for chosen, counts in _alike(axes, bins[0] * bins[1] * channels):
        rows, columns = (axis.taps(chosen, count) for axis, count in zip(axes, counts, strict=True))
        first = (rois[chosen, 0].long().view(-1, 1, 1, 1, 1) * planes + plane) * (height * width)
        places = (first + _across(rows.pixel * width, columns.pixel, torch.add)).squeeze(4)
        result, detail = reduce(pixels.index_select(0, places.flatten()).view(*places.shape, channels), rows, columns)
        order.append(chosen)
        results.append(result)
        details += [] if detail is None else [detail]
    back = torch.cat(order).argsort()
    out = torch.cat(results)[back].permute(0, 3, 1, 2).contiguous()
    if len(details) == len(results):
        return out, torch.cat(details)[back].permute(0, 3, 1, 2).int().contiguous()
    return out, torch.arange(out[0].numel(), dtype=torch.int32, device=out.device).view(out.shape[1:]).expand(out.shape)


def _alike(axes: tuple[_Axis, _Axis], values_per_tap: int) -> Iterator[tuple[Tensor, tuple[int, int]]]:
    groups: dict[tuple[int, int], list[int]] = {}
    for region, needs in enumerate(zip(axes[0].needs.tolist(), axes[1].needs.tolist(), strict=True)):
        groups.setdefault(needs, []).append(region)
    for (high, wide), regions in groups.items():
        at_once = max(_VALUES_AT_ONCE // max(4 * high * wide * values_per_tap, 1), 1)
        for chosen in torch.tensor(regions, device=axes[0].needs.device).split(at_once):
            yield chosen, (high, wide)
