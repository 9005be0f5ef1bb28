"""Deformable convolution, with the values and gradients of torchvision's kernel."""

import itertools

import torch
from torch import Tensor


def deform_conv2d(image: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *settings: int) -> Tensor:
    """One place of the kernel at a time, so that the unfolded image never exists whole."""
    stride, padding, dilation, (groups, offset_groups, has_mask) = (
        settings[:2],
        settings[2:4],
        settings[4:6],
        settings[6:],
    )
    if any(each.dim() != 4 for each in (image, weight, offset)) or min(*stride, *dilation) < 1 or min(padding) < 0:
        raise RuntimeError("deform_conv2d takes tensors of four dimensions, and positive strides and dilations")
    (batch, channels, *size), kernel = image.shape, weight.shape[2:]
    out_size = [(size[i] + 2 * padding[i] - dilation[i] * (kernel[i] - 1) - 1) // stride[i] + 1 for i in (0, 1)]
    places = (batch, offset_groups * kernel.numel(), *out_size)
    if weight.shape[1] * groups != channels or weight.shape[0] % groups or channels % offset_groups:
        raise RuntimeError(f"the weight {list(weight.shape)} and the groups do not fit the input {list(image.shape)}")
    if offset.shape != (batch, 2 * places[1], *out_size) or (has_mask and mask.shape != places):
        raise RuntimeError(f"offset.shape or mask.shape is not valid: for this output a mask's is {list(places)}")
    shifts = offset.reshape(batch, offset_groups, *kernel, 2, *out_size)
    pixels = image.reshape(batch, offset_groups, channels // offset_groups, size[0] * size[1])
    rows, columns = (torch.arange(out_size[i], device=image.device) * stride[i] - padding[i] for i in (0, 1))
    out = bias.view(1, -1, 1, 1)
    for y, x in itertools.product(*map(range, kernel)):
        at_rows = shifts[:, :, y, x, 0] + (rows[:, None] + y * dilation[0])
        sampled = _between_pixels(pixels, size, at_rows, shifts[:, :, y, x, 1] + (columns + x * dilation[1]))
        if has_mask:
            sampled = sampled * mask.reshape(batch, offset_groups, *kernel, 1, out_size[0] * out_size[1])[:, :, y, x]
        filters = weight[:, :, y, x].reshape(groups, -1, channels // groups)
        product = filters @ sampled.view(batch, groups, channels // groups, out_size[0] * out_size[1])
        out = out + product.view(batch, len(weight), *out_size)
    return out


def _between_pixels(pixels: Tensor, size: list[int], rows: Tensor, columns: Tensor) -> Tensor:
    """Not grid_sample, whose rounding would put a whole-numbered place on either side of a pixel's edge."""
    rows, columns = (each.flatten(2).unsqueeze(2) for each in (rows, columns))
    top, left = rows.detach().floor(), columns.detach().floor()
    total = pixels.new_zeros(())
    for row, row_share in ((top, 1 - (rows - top)), (top + 1, rows - top)):
        for column, share in ((left, 1 - (columns - left)), (left + 1, columns - left)):
            is_outside = ~((row >= 0) & (row < size[0]) & (column >= 0) & (column < size[1]))
            place = (row.long() * size[1] + column.long()).masked_fill(is_outside, 0)
            values = pixels.gather(3, place.expand(-1, -1, pixels.shape[2], -1)).masked_fill(is_outside, 0)
            total = total + values * (row_share * share)
    return total
