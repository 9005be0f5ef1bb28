"""A simulated card that has cuBLAS and cuDNN, and none of torch's own kernels."""

import ctypes
import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

aten = torch.ops.aten
TOLERANCES = {
    torch.float16: 1e-3,
    torch.bfloat16: 8e-3,
    torch.float32: 1e-4,
    torch.float64: 1e-12,
    torch.complex64: 1e-4,
    torch.complex128: 1e-12,
}
needs_a_kernel_of_torchs = functools.partial(pytest.raises, RuntimeError, match="no kernel image")


def compare(function, *shapes, dtype=torch.float32):
    """The card's values, against those of the CPU in double precision."""
    operands = [torch.randn(shape, dtype=dtype) for shape in shapes]
    expected = function(*(operand.to(torch.promote_types(dtype, torch.float64)) for operand in operands))
    result = function(*(operand.cuda() for operand in operands))
    assert result.dtype == dtype
    assert_close(result.cpu(), expected, check_dtype=False, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


def products_are_right():
    torch.manual_seed(0)
    products = [
        (torch.mm, (5, 300), (300, 3)),
        (lambda a, b: a.mT @ b.mT, (7, 5), (3, 7)),
        (lambda a, b: a[1:, 2:] @ b[:, :2], (5, 9), (7, 3)),
        (lambda a, b: a.mH @ b, (7, 5), (7, 3)),
        (lambda c, a, b: torch.addmm(c, a, b, alpha=2, beta=-0.5), (5, 3), (5, 7), (7, 3)),
        (lambda a, b: torch.bmm(a, b.mT), (2, 5, 7), (2, 3, 7)),
        (lambda a, b: torch.bmm(a, b.expand(2, 7, 3)), (2, 5, 7), (7, 3)),
        (lambda c, a, b: torch.baddbmm(c, a, b, beta=2), (2, 5, 3), (2, 5, 7), (2, 7, 3)),
        (torch.mv, (5, 7), (7,)),
        (lambda y, a, x: torch.addmv(y, a.T, x[::2]), (5,), (7, 5), (14,)),
        (lambda x, y: torch.dot(x[::2], y), (600,), (300,)),
        (torch.vdot, (7,), (7,)),
    ]
    for (function, *shapes), dtype in itertools.product(products, TOLERANCES):
        compare(function, *shapes, dtype=dtype)


def a_linear_layers_bias_goes_through_cublaslt():
    def linear_then(activation):
        def fused(bias, a, b):
            if not a.is_cuda:
                return activation(a @ b + bias)
            return torch._addmm_activation(bias, a, b, use_gelu=activation is not F.relu)

        return fused

    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        compare(F.linear, (16, 24), (8, 24), (8,), dtype=dtype)
        for activation in (F.relu, functools.partial(F.gelu, approximate="tanh")):
            compare(linear_then(activation), (8,), (16, 24), (24, 8), dtype=dtype)


def torchs_own_part_of_a_product_fails():
    a = torch.randn(8, 8).cuda()
    for needs_one in (
        lambda: a + a,
        lambda: torch.addmm(a[0], a, a, beta=2),  # the bias is spread by a copy
        lambda: a[::2, ::2] @ a[::2, ::2],  # no stride is 1
        lambda: torch.addmm(a, a[:, :0], a[:0], beta=2),
    ):
        with needs_a_kernel_of_torchs():
            needs_one()
    with pytest.raises(RuntimeError, match="not implemented for 'Long'"):
        torch.mm(*[torch.ones(2, 2, dtype=torch.int64).cuda()] * 2)


def the_rest_of_cublas_refuses():
    not_initialized, x = 1, torch.ones(4).cuda()
    scale = ctypes.CDLL(f"libcublas.so.{torch.version.cuda.split('.')[0]}").cublasSscal_v2
    handle, data = map(ctypes.c_void_p, (torch.cuda.current_blas_handle(), x.data_ptr()))
    assert scale(handle, len(x), ctypes.byref(ctypes.c_float(2)), data, 1) == not_initialized


def gradient_of(convolution, index):
    def gradient(*operands):
        result = convolution(*(operand.requires_grad_() for operand in operands))
        weights = (torch.arange(result.numel()) % 3).view(result.shape).to(result.dtype).to(result.device)
        return torch.autograd.grad(result, operands[index], weights)[0]

    return gradient


def convolutions_are_right():
    for convolution, *shapes in (
        (functools.partial(F.conv1d, stride=2), (2, 3, 9), (4, 3, 3)),
        (functools.partial(F.conv2d, padding=1, dilation=2, groups=2), (2, 4, 7, 6), (6, 2, 3, 2)),
        (functools.partial(F.conv_transpose2d, stride=2, output_padding=1), (2, 4, 3, 3), (4, 2, 3, 3)),
        (F.conv3d, (1, 2, 4, 4, 4), (3, 2, 2, 2, 2)),
    ):
        for function in (convolution, gradient_of(convolution, 0), gradient_of(convolution, 1)):
            for dtype in (torch.float16, torch.float32, torch.float64):
                compare(function, *shapes, dtype=dtype)


def torchs_own_part_of_a_convolution_fails():
    signal, weight, bias = (torch.randn(shape).cuda() for shape in ((2, 4, 5, 5), (4, 4, 1, 1), (4,)))

    def backward(*wanted, call=aten.convolution_backward.default):
        return call(signal, signal, weight, [4], [1, 1], [0, 0], [1, 1], False, [0, 0], 1, wanted)

    composite = functools.partial(
        aten.convolution_backward.default._op_dk, torch._C.DispatchKey.CompositeExplicitAutograd
    )
    assert_close(backward(True, True, False, call=composite)[1].cpu(), backward(False, True, False)[1].cpu())
    for needs_one in (
        lambda: F.conv2d(signal, weight, bias),
        lambda: F.conv2d(signal.mT, weight),
        lambda: F.conv2d(signal, torch.randn(4, 1, 3, 3).cuda(), groups=4),  # torch has its own depthwise kernel
        lambda: backward(True, True, True),
    ):
        with needs_a_kernel_of_torchs():
            needs_one()
    with torch.backends.cudnn.flags(enabled=False), needs_a_kernel_of_torchs():
        F.conv2d(signal, torch.randn(4, 4, 3, 3).cuda())
