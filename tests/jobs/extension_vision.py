"""torchvision's operators in torch, against the CPU kernels of a torchvision that works."""

import gpuguard  # isort: skip

import itertools

import pytest
import torch
import torchvision
from torch.testing import assert_close
from torchvision import ops


def boxes(count, generator):
    """Some lie outside the image, some on whole or half pixels, and some are thin."""
    corners = torch.rand(count, 2, generator=generator) * 30 - 6
    found = torch.cat([corners, corners + torch.rand(count, 2, generator=generator) ** 2 * 24 + 0.01], 1)
    found[::3] = (found[::3] * 2).round() / 2 + torch.tensor([0, 0, 1, 1])
    return found


def cases():
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(*shape, generator=generator)

    image = normal(2, 12, 11, 14)
    rois = torch.cat([torch.arange(40)[:, None] % 2, boxes(40, generator)], 1)
    for scale in (1.0, 0.5):
        for samples, aligned in itertools.product((-1, 2), (False, True)):
            yield ops.roi_align, (image, rois), ((2, 3), scale, samples, aligned)
        yield from ((ops.ps_roi_align, (image, rois), ((2, 3), scale, samples)) for samples in (-1, 2))
        yield ops.roi_pool, (image.relu(), rois), ((2, 3), scale)
        yield ops.ps_roi_pool, (image, rois), ((2, 3), scale)
    yield ops.roi_align, (image, rois[:0]), (2,)
    for offsets in (normal(2, 36, 6, 12) * 3, (normal(2, 36, 6, 12) * 2).round()):
        tensors = (image, offsets, normal(4, 6, 3, 2), normal(4), normal(2, 18, 6, 12))
        yield (lambda *given: ops.deform_conv2d(*given[:4], (2, 1), (1, 0), (1, 2), given[4])), tensors, ()
    yield ops.deform_conv2d, (image, normal(2, 18, 9, 12), normal(5, 12, 3, 3)), ()
    for count, threshold in ((0, 0.5), (300, 0.2), (2500, 0.7)):
        yield ops.nms, (boxes(count, generator), normal(count).round(decimals=1)), (threshold,)


def results(device):
    found = []
    for (function, tensors, options), dtype in itertools.product(cases(), (torch.float64, torch.float32)):
        inputs = [each.to(device, dtype, copy=True).requires_grad_(each.dim() != 2) for each in tensors]
        out = function(*inputs, *options)
        assert out.device.type == device
        weights = torch.arange(out.numel(), device=device).view(out.shape).cos().to(dtype)
        leaves = [each for each in inputs if each.requires_grad]
        # torchvision's backward pass of ps_roi_pool takes other bins at the edge than its forward one.
        has_gradient = out.requires_grad and function is not ops.ps_roi_pool
        gradients = torch.autograd.grad(out, leaves, weights) if has_gradient else ()
        found.append([each.detach().cpu() for each in (out, *gradients)])
    return found


def save_reference():
    torch.save(results("cpu"), "reference.pt")


def compare():
    for number, (got, want) in enumerate(zip(results("cuda"), torch.load("reference.pt"), strict=True)):
        tolerance = 1e-4 if number % 2 else 1e-6  # some of its kernels take the scale and the shares as float32
        assert_close(
            got, want, atol=tolerance, rtol=tolerance, msg=lambda text, number=number: f"case {number // 2}: {text}"
        )
    image, rois = torch.rand(1, 4, 6, 6, device="cuda").double(), torch.tensor([[0.0, 1, 1, 9, 4]], device="cuda")
    torch.autograd.gradcheck(lambda x: ops.ps_roi_pool(x, rois.double(), 2), image.requires_grad_(), fast_mode=True)
    with torch.autocast("cuda"):
        assert ops.roi_align(image.half(), rois, 2).dtype == torch.float16
    with pytest.raises(RuntimeError, match="same type") as raised:
        ops.roi_align(image.half(), rois, 2)
    assert not isinstance(raised.value, gpuguard.GuardError)
    assert torchvision.transforms.functional.resize(image, [3, 3]).is_cuda
