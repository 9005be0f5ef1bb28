"""Attention as its definition reads, in float64 on the CPU."""

import math

import torch

TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def scores(query, key, visible=None, bias=None, scale=None):
    """Inputs are `[batch, position, *heads, feature]`, and scores `[batch, *heads, query, key]`."""
    result = torch.einsum("bm...k,bn...k->b...mn", query, key) * (query.shape[-1] ** -0.5 if scale is None else scale)
    result = result if bias is None else result + bias
    return result if visible is None else result.masked_fill(~visible, -math.inf)


def attention(query, key, value, bias=None, *, visible=None, scale=None):
    logits = scores(query, key, visible, bias, scale)
    is_blind = logits.isneginf().all(-1, keepdim=True)
    weights = logits.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)
    return torch.einsum("b...mn,bn...k->bm...k", weights, value)


def causal(length):
    return torch.ones(length, length, dtype=torch.bool).tril()


def exact(tensor):
    return tensor.detach().cpu().double()


def random(*shape, dtype=torch.float32, device="cpu", count=3):
    return [torch.randn(*shape).to(dtype).to(device) for _ in range(count)]


def assert_close(got, want, dtype=None):
    size = max(1.0, want.abs().max().item()) if want.numel() and want.isfinite().all() else 1.0
    torch.testing.assert_close(exact(got), want.detach(), rtol=0, atol=TOLERANCE[dtype or got.dtype] * size)


def assert_matches(function, inputs, expected=attention):
    """Compare the values, and the gradients of all the inputs. Return the output."""
    ours, theirs = [t.detach().requires_grad_() for t in inputs], [exact(t).requires_grad_() for t in inputs]
    got, want = function(*ours), expected(*theirs)
    assert_close(got, want, inputs[0].dtype)
    grad = torch.randn(got.shape).to(got.dtype)
    gradients = torch.autograd.grad(got, ours, grad.to(got.device))
    for gradient, wanted in zip(gradients, torch.autograd.grad(want, theirs, grad.double()), strict=True):
        assert_close(gradient, wanted)
    return got
