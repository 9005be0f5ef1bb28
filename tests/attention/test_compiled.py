"""The fallback's operators inside compiled and exported graphs, on the CPU."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from xformers.ops import fmha

from tests.attention import reference
from tests.attention.reference import assert_close, assert_matches, exact, random

pytestmark = pytest.mark.usefixtures("seeded_torch")

attention = fmha.memory_efficient_attention


def compiled(function, backend="aot_eager"):
    return torch.compile(function, backend=backend, fullgraph=True)


def test_inductor_runs_both_passes():
    bias = fmha.LowerTriangularMask()
    model = compiled(lambda *qkv: attention(*qkv, bias), "inductor")
    assert_matches(model, random(2, 6, 2, 8), lambda *qkv: reference.attention(*qkv, visible=reference.causal(6)))


def test_new_lengths_need_no_new_graph():
    counter = CompileCounterWithBackend("aot_eager")
    model = compiled(lambda x, bias: attention(x, x, x, bias), counter)
    x = torch.randn(1, 9, 2, 8)
    for lengths in ([2, 7], [5, 4], [8, 1]):
        want = reference.attention(*[exact(x)] * 3, visible=torch.block_diag(*map(reference.causal, lengths)))
        assert_close(model(x, fmha.attn_bias.BlockDiagonalCausalMask.from_seqlens(lengths)), want)
    assert counter.frame_count == 1


def test_both_passes_drop_the_same_weights():
    query, key, value = (tensor.requires_grad_() for tensor in random(1, 30, 2, 8))
    model = compiled(lambda *qkv: attention(*qkv, p=0.5))
    out = model(query, key, value)
    (gradient,) = torch.autograd.grad(out, value, out.detach())
    assert (gradient * value).sum().item() == pytest.approx(out.square().sum().item(), rel=1e-4)  # it is linear
    assert not torch.equal(model(query, key, value), out)


def test_forward_and_backward_called_by_hand():
    def gradients(*qkv):
        out, lse = fmha.memory_efficient_attention_forward_requires_grad(*qkv)
        return fmha.memory_efficient_attention_backward(torch.ones_like(out), out, lse, *qkv)

    inputs = random(2, 6, 2, 8)
    theirs = [exact(tensor).requires_grad_() for tensor in inputs]
    wanted = torch.autograd.grad(reference.attention(*theirs).sum(), theirs)
    with torch.inference_mode():
        inferred = gradients(*(tensor.clone() for tensor in inputs))
    for found in (compiled(gradients)(*inputs), inferred):
        for got, want in zip(found, wanted, strict=True):
            assert_close(got, want)


@pytest.mark.parametrize("strict", [True, False])
def test_export(strict):
    class Model(torch.nn.Module):
        def forward(self, query, key, value):
            return attention(query, key, value)

    exported = torch.export.export(Model(), tuple(random(1, 6, 2, 8)), strict=strict)
    assert_matches(exported.module(), random(1, 6, 2, 8))
