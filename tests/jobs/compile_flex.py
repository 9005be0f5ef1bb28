"""flex_attention where its graph runs eagerly. The reference spells out, in float64, what a BlockMask means."""

import contextlib
import math
import random
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gpuguard
from gpuguard._attention import chunked
from gpuguard._core.ladder import CannotApply
from gpuguard._integrations.compile import eager_graph
from tests.jobs.scenarios import actions

BLOCK, HEAD = 128, 16
RETURN_LSE = {"return_lse": True}


class Problem(NamedTuple):
    tensors: list  # query, key, value and the bias that score_mod captures
    blocks: torch.Tensor  # [batch, head, row, column]: 0 is left out, 1 is partial, 2 is full
    documents: torch.Tensor

    def score_mod(self, score, b, h, q, k):
        return 3 * torch.tanh(score / 3) + self.tensors[3][h, k] - (q - k).abs() * 0.01 * (b + 1)

    def mask_mod(self, b, h, q, k):
        return (self.documents[q] == self.documents[k]) & ((q + k + h + b) % 3 > 0)

    def to(self, *where):
        tensors = [tensor.detach().to(*where).requires_grad_() for tensor in self.tensors]
        return Problem(tensors, self.blocks, self.documents.to(tensors[0].device))

    def block_mask(self):
        listed = []
        for kind in (1, 2):
            is_kind = self.blocks == kind
            shuffled = (is_kind + torch.rand(is_kind.shape) / 2).argsort(descending=True)
            listed += [each.int().to(self.documents.device) for each in (is_kind.sum(-1), shuffled)]
        lengths = tuple(tensor.shape[2] for tensor in self.tensors[:2])
        return BlockMask.from_kv_blocks(*listed, BLOCK, self.mask_mod, seq_lengths=lengths)

    def attend(self, function):
        return function(*self.tensors[:3], self.score_mod, self.block_mask(), enable_gqa=True, **RETURN_LSE)

    def reference(self):
        query, key, value = self.tensors[:3]
        key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
        scores = query @ key.mT / math.sqrt(HEAD)
        b, h, q, k = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
        kind = self.blocks[b % self.blocks.shape[0], h % self.blocks.shape[1], q // BLOCK, k // BLOCK]
        is_visible = (kind == 2) | ((kind == 1) & self.mask_mod(b, h, q, k))
        sees = is_visible.any(-1, keepdim=True)
        scores = self.score_mod(scores, b, h, q, k).where(is_visible, -math.inf).where(sees, 0)
        return (scores.softmax(-1) * sees) @ value, scores.logsumexp(-1).where(sees[..., 0], -math.inf)


def problem(seed, dtype=torch.float32):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    batch, heads, queries, keys = 2, 4, choose([1, 130, 256]), choose([200, 256, 300])
    shared = (choose([1, batch]), choose([1, 2, heads]), keys)
    query = torch.randn(batch, queries, heads, HEAD).transpose(1, 2)
    tensors = [query, torch.randn(*shared, HEAD), torch.randn(*shared, 2 * HEAD), torch.randn(heads, keys)]
    mask_batch = batch if shared[0] == 1 else choose([1, batch])
    blocks = torch.randint(3, (mask_batch, choose([1, heads]), -(-queries // BLOCK), -(-keys // BLOCK)))
    return Problem([tensor.to(dtype) for tensor in tensors], blocks, torch.randint(2, (300,)))


def with_gradients(given, results):
    out, lse = results
    learned = [tensor for tensor in given.tensors if tensor.requires_grad]
    weights = torch.arange(out.numel(), dtype=torch.float64).view(out.shape).sin().to(out.device)
    loss = (out.double() * weights).sum() + (lse.where(lse.isfinite(), 0).double() * weights[..., 0]).sum()
    return [each.detach().double().cpu() for each in (out, lse, *torch.autograd.grad(loss, learned))]


def compare(seed, function, dtype=torch.float32, tolerance=1e-4, learns_bias=True):
    on_card, exact = problem(seed, dtype).to("cuda"), problem(seed, dtype).to(torch.float64)
    on_card.tensors[3].requires_grad = exact.tensors[3].requires_grad = learns_bias
    results = on_card.attend(function)
    assert results[0].dtype == dtype
    assert results[0].transpose(1, 2).is_contiguous()
    got, want = with_gradients(on_card, results), with_gradients(exact, exact.reference())
    assert_close(got, want, rtol=tolerance, atol=tolerance)


@contextlib.contextmanager
def unforced():
    gpuguard.configure(force="")
    try:
        yield
    finally:
        gpuguard.configure(force="compile")


def values_and_gradients():
    for seed in range(5):  # the later ones have dynamic sizes
        with mock.patch.object(chunked, "MAX_GPU_SCORES_PER_CHUNK", 1 << (26, 17)[seed % 2]):
            compare(seed, torch.compile(flex_attention, fullgraph=True))
    assert actions() == {("forced-fallback", "fell-back")}


def half_precision_under_checkpointing():
    def checkpointed(query, key, value, score_mod, block_mask, **options):
        def attend(*tensors):
            return flex_attention(*tensors, score_mod, block_mask, **options)

        return checkpoint(attend, query, key, value, use_reentrant=False)

    compare(5, torch.compile(checkpointed, fullgraph=True), torch.float16, 2e-2)


def as_aot_autograd_traces_it(function):
    """Both graphs are those that Inductor would get, and run as a backward graph does that it could not build."""

    def eagerly(module, inputs):
        run = eager_graph.eager_backward(eager_graph.Snapshot(module), inputs, None)
        return torch._functorch.aot_autograd.make_boxed_func(run)

    return torch.compile(function, backend=aot_autograd(fw_compiler=eagerly), fullgraph=True, dynamic=False)


def a_backward_graph():
    compare(6, as_aot_autograd_traces_it(flex_attention), learns_bias=False)
    compare(7, as_aot_autograd_traces_it(flex_attention), torch.float16, 2e-2, learns_bias=False)
    with pytest.raises(CannotApply, match="tensors that score_mod captures"):
        compare(6, as_aot_autograd_traces_it(flex_attention))


def a_backward_graph_keeps_the_derivative_that_score_mod_was_written_with():
    def rounded(score, *_):
        return score + (score.round() - score).detach()

    torch.manual_seed(0)
    query = (torch.randint(-4, 5, (1, 1, BLOCK, HEAD)) / 3).cuda().requires_grad_()  # no score lies near a half
    exact = query.detach().double().cpu().requires_grad_()
    as_aot_autograd_traces_it(flex_attention)(query, query, query, rounded, scale=1.0).sin().sum().backward()
    (rounded(exact @ exact.mT).softmax(-1) @ exact).sin().sum().backward()
    assert_close(query.grad.double().cpu(), exact.grad, rtol=1e-4, atol=1e-4)


def what_is_not_listed_is_never_read():
    """As in a paged cache. The bias, too, has entries only for the keys that the mask shows."""
    query, key, value = (torch.randn(1, 2, 2 * BLOCK, HEAD).cuda() for _ in range(3))
    key[:, 1, BLOCK:] = value[:, 1, BLOCK:] = math.nan
    counts, bias = torch.tensor([[[2, 2], [1, 0]]]).int().cuda(), torch.zeros(8).cuda()
    indices = torch.arange(2).expand(1, 2, 2, 2).int().cuda().contiguous()
    mask = BlockMask.from_kv_blocks(counts, indices, mask_mod=lambda b, h, q, k: q == k)
    query.requires_grad_()
    out = torch.compile(flex_attention)(
        query, key, value, lambda s, b, h, q, k: s * (q - k + 1).sqrt() + bias[q - k], mask
    )
    assert_close(out, value.nan_to_num(0))
    assert_close(torch.autograd.grad(out.sum(), query)[0], torch.zeros_like(query))


def memory_is_linear_in_the_length():
    def peak(length, is_windowed):
        query = torch.randn(1, 1, length, HEAD).cuda().requires_grad_()
        blocks = torch.arange(length // BLOCK).int().cuda()
        indices = ((blocks[:, None] - blocks) % len(blocks))[None, None]
        mask = BlockMask.from_kv_blocks(torch.ones_like(blocks)[None, None], indices) if is_windowed else None
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        torch.compile(flex_attention, dynamic=False)(query, query, query, block_mask=mask).sum().backward()
        return torch.cuda.max_memory_allocated() - before

    peak(BLOCK, False)  # cuBLAS takes its workspace
    with mock.patch.object(chunked, "MAX_GPU_SCORES_PER_CHUNK", 1 << 17):
        for is_windowed in (False, True):
            assert peak(2048, is_windowed) < 4.2 * peak(512, is_windowed)


def a_model_that_is_left_uncompiled():
    """torch.compile() itself fails, as beside a Triton that torch cannot import from."""
    error = ImportError("cannot import name 'AttrsDescriptor' from 'triton.compiler.compiler'")
    with unforced(), mock.patch.object(gpuguard._core.policy.settings, "uncompiled_runs", 0):
        with mock.patch.object(torch._TorchCompileInductorWrapper, "__init__", side_effect=error):
            assert torch.compile(flex_attention) is flex_attention
        compare(1, flex_attention)


def the_second_run_of_a_retry():
    attempts = []

    @gpuguard.guard(retry=True)
    def attend(*args, **kwargs):
        attempts.append(None)
        if len(attempts) == 1:
            raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")
        return torch.compile(flex_attention)(*args, **kwargs)

    with unforced():
        compare(2, attend)
    assert len(attempts) == 2


def plain_eager_calls_are_left_alone():
    query = torch.randn(1, 1, 2 * BLOCK, HEAD).cuda()
    mask = BlockMask.from_kv_blocks(*(torch.zeros(1, 1, *shape).int().cuda() for shape in ((2,), (2, 2))))
    dense = torch.nn.functional.scaled_dot_product_attention(query, query, query)
    assert_close(flex_attention(query, query, query, block_mask=mask), dense, rtol=1e-3, atol=1e-3)


def inductors_kernel_means_the_same():
    """The simulator computes it, which checks the reference. Then the backward graph cannot be built."""
    from torch._inductor.graph import GraphLowering

    def lower(graph, *args):
        if graph.is_backward:
            raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")
        return run(graph, *args)

    run, options = GraphLowering.run, {"BLOCK_M": 32, "BLOCK_N": 32, "FORCE_USE_FLEX_ATTENTION": True}
    attend = torch.compile(lambda *args, **more: flex_attention(*args, **more, kernel_options=options))
    with unforced(), mock.patch.object(GraphLowering, "run", lower):
        compare(9, attend, learns_bias=False)
    assert actions() == {("no-compiler", "fell-back")}
