"""xformers' functions on CPU tensors, where every call falls back, against the float64 reference."""

import functools
import math
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint
from xformers.ops import fmha

from gpuguard._attention import backends, chunked
from gpuguard._packages.xformers import biases
from tests.attention import reference
from tests.attention.biases import examples
from tests.attention.reference import assert_close, assert_matches, exact, random

pytestmark = [pytest.mark.stack, pytest.mark.usefixtures("seeded_torch")]

attention = fmha.memory_efficient_attention
classes = fmha.attn_bias
WITH_TENSOR = "LowerTriangularMaskWithTensorBias"
CLASSES = [name for name in biases.KNOWN if hasattr(classes, name) and name != WITH_TENSOR]
DTYPES = st.sampled_from(list(reference.TOLERANCE))
SCALES = st.sampled_from([None, 0.3, -0.2, 0.0])
HEADS = {3: (), 4: (2,), 5: (2, 3)}
has_partial = pytest.mark.skipif(not hasattr(fmha, "memory_efficient_attention_partial"), reason="came with 0.0.24")


@pytest.fixture(params=["fused", "chunked"])
def engine(request, monkeypatch):
    """Chunks are three rows high, so that small inputs have several."""
    for name, value in {"SCORES_PER_CHUNK": 1, "FEWEST_ROWS": 3}.items():
        monkeypatch.setattr(chunked, name, value)
    if request.param == "chunked":
        monkeypatch.setattr(backends, "has_fused_kernel", lambda *_: False)


def quick(count):
    return settings(max_examples=count, suppress_health_check=list(HealthCheck))


def inputs_for(batch, queries, keys, heads, dtype, value_size=8):
    shapes = [(queries, 8), (keys, 8), (keys, value_size)]
    return [torch.randn(batch, length, *heads, size).to(dtype) for length, size in shapes]


def test_every_bias_class_of_this_release_is_known():
    bases = {"AttentionBias", "AttentionBiasSubTensor"}
    kinds = [getattr(classes, name) for name in dir(classes) if name not in bases and name[0] != "_"]
    names = {kind.__name__ for kind in kinds if isinstance(kind, type) and issubclass(kind, classes.AttentionBias)}
    assert names == {*CLASSES, WITH_TENSOR}


@pytest.mark.usefixtures("engine")
@pytest.mark.parametrize("name", CLASSES)
@quick(8)
@given(data=st.data(), dimensions=st.sampled_from([4, 5]), dtype=DTYPES, scale=SCALES, size=st.sampled_from([8, 5]))
def test_bias_classes(name, data, dimensions, dtype, scale, size):
    bias, visible = data.draw(examples(name))
    if "Paged" not in name:
        assert torch.equal(bias.materialize(visible.shape) == 0, visible)
    inputs = inputs_for(1 if "Block" in name else 2, *visible.shape, HEADS[dimensions], dtype, size)
    expected = functools.partial(reference.attention, visible=visible, scale=scale)
    out = assert_matches(functools.partial(attention, attn_bias=bias, scale=scale), inputs, expected)
    assert out.is_contiguous()
    assert out.dtype == dtype


@pytest.mark.usefixtures("engine")
@pytest.mark.parametrize("dimensions", HEADS)
@quick(16)
@given(
    kind=st.sampled_from(["none", "causal", "tensor", "learnt", "causal and learnt"]),
    lengths=st.tuples(st.integers(1, 11), st.integers(1, 11)),
    dtype=DTYPES,
    scale=SCALES,
)
def test_layouts_with_plain_and_tensor_biases(dimensions, kind, lengths, dtype, scale):
    heads = HEADS[dimensions]
    if dimensions == 3 and kind == "causal and learnt":
        kind = "learnt"  # xformers forbids that class in this layout
    inputs = inputs_for(2, *lengths, heads, dtype)
    visible = torch.ones(lengths, dtype=torch.bool).tril() if "causal" in kind else None
    fixed = torch.randn(lengths[1]).to(dtype).expand(2, *heads, *lengths) if kind == "tensor" else None
    if "learnt" in kind:
        inputs.append(torch.randn(2, *heads, *lengths).to(dtype))

    def run(query, key, value, bias=fixed):
        if "causal" in kind:
            bias = classes.LowerTriangularMask() if bias is None else classes.LowerTriangularMask().add_bias(bias)
        return attention(query, key, value, bias, scale=scale)

    def expected(query, key, value, bias=fixed):
        return reference.attention(query, key, value, bias, visible=visible, scale=scale)

    assert_matches(run, inputs, expected)


@pytest.mark.usefixtures("engine")
def test_keys_shared_by_a_group_of_heads():
    def shared(function):
        return lambda query, key, value: function(query, key.expand_as(query), value.expand_as(query))

    inputs = [*random(2, 9, 2, 3, 8, count=1), *random(2, 9, 2, 1, 8, count=2)]
    assert_matches(shared(attention), inputs, shared(reference.attention))


@pytest.mark.usefixtures("engine")
@pytest.mark.parametrize("hidden", [-math.inf, torch.finfo(torch.float32).min])
def test_a_row_that_a_tensor_bias_hides_whole(hidden):
    bias = torch.randn(1, 2, 7, 7)
    bias[:, :, 2] = hidden
    assert_matches(attention, [*random(1, 7, 2, 8), bias])


@pytest.mark.usefixtures("engine")
@pytest.mark.parametrize("lengths", [([3, 0, 4], [2, 5, 0]), ([0], [3]), ([3], [0])])
def test_empty_blocks(lengths):
    visible = torch.block_diag(*(torch.ones(shape, dtype=torch.bool) for shape in zip(*lengths, strict=True)))
    bias = classes.BlockDiagonalMask.from_seqlens(*lengths)
    inputs = inputs_for(1, *visible.shape, (2,), torch.float32)
    assert_matches(lambda *qkv: attention(*qkv, bias), inputs, functools.partial(reference.attention, visible=visible))


@pytest.mark.usefixtures("engine")
def test_padding_is_never_read_and_lengths_may_change_in_place():
    bias = classes.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([1, 1], 6, [2, 3])
    query, key, value = inputs_for(1, 2, 12, (2,), torch.float32)
    attention(query, key, value, bias)
    bias.k_seqinfo.seqlen.add_(1)
    visible = torch.tensor([[1] * 3 + [0] * 9, [0] * 6 + [1] * 4 + [0] * 2]).bool()
    want = reference.attention(*map(exact, (query, key, value)), visible=visible)
    key[:, ~visible.any(0)] = value[:, ~visible.any(0)] = math.nan
    assert_close(attention(query, key, value, bias), want)


@pytest.mark.usefixtures("engine")
def test_autocast_does_not_reach_inside():
    with torch.autocast("cpu", torch.bfloat16):
        out = attention(*(inputs := random(1, 9, 2, 8)))
    assert out.dtype == torch.float32
    assert_close(out, reference.attention(*map(exact, inputs)))


@pytest.mark.usefixtures("engine")
@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: functools.partial(checkpoint, f, use_reentrant=False)])
def test_dropout_uses_one_mask_in_both_passes(wrap):
    """With the identity for values, the output is the weights, and so shows the mask."""
    query, key = random(1, 40, 2, 40, count=2)
    value = torch.eye(40)[None, :, None].repeat(1, 1, 2, 1)
    bias = classes.BlockDiagonalMask.from_seqlens([16, 24])
    visible = torch.block_diag(torch.ones(16, 16), torch.ones(24, 24)).bool()

    def run(*qkv):
        torch.manual_seed(5)
        return wrap(attention)(*qkv, bias, 0.25)

    kept = (run(query, key, value) != 0).transpose(1, 2)
    assert kept[..., visible].float().mean() == pytest.approx(0.75, abs=0.04)
    assert not torch.equal(attention(query, key, value, bias, 0.25), run(query, key, value))

    def expected(query, key, value):
        weights = reference.scores(query, key, visible).softmax(-1) * kept / 0.75
        return torch.einsum("bhmn,bnhk->bmhk", weights, value)

    assert_matches(run, [query, key, value], expected)
    assert not attention(query, key, value, p=1.0).any()


@has_partial
def test_a_wider_output_has_the_wider_precision():
    inputs = random(1, 9, 2, 8, dtype=torch.bfloat16)
    out = attention(*inputs, output_dtype=torch.float32)
    assert out.dtype == torch.float32
    assert_close(out, reference.attention(*map(exact, inputs)))


def test_the_forward_variant_builds_no_graph():
    inputs = [tensor.requires_grad_() for tensor in random(2, 9, 8)]
    out = fmha.memory_efficient_attention_forward(*inputs, scale=0.5)
    assert not out.requires_grad
    assert_close(out, reference.attention(*map(exact, inputs), scale=0.5))


@pytest.mark.usefixtures("engine")
@pytest.mark.parametrize("op", [None, fmha.cutlass.FwOp])
@pytest.mark.parametrize("name", ["LowerTriangularFromBottomRightMask", "BlockDiagonalCausalMask"])
@quick(5)
@given(data=st.data())
def test_forward_and_backward_called_by_hand(name, op, data):
    bias, visible = data.draw(examples(name))
    inputs = inputs_for(1, *visible.shape, (2,), torch.float32)
    out, lse = fmha.memory_efficient_attention_forward_requires_grad(*inputs, bias, op=op)
    gradients = fmha.memory_efficient_attention_backward(grad := torch.randn_like(out), out, lse, *inputs, bias)

    theirs = [exact(tensor).requires_grad_() for tensor in inputs]
    want = reference.attention(*theirs, visible=visible)
    for got, wanted in zip([out, *gradients], [want, *torch.autograd.grad(want, theirs, exact(grad))], strict=True):
        assert_close(got, wanted)
    lengths = bias.q_seqinfo.seqstart.diff().tolist() if len(lse) > 1 else [len(visible)]
    unpadded = torch.cat([rows[:, :length] for rows, length in zip(lse, lengths, strict=True)], -1)
    assert_close(unpadded, reference.scores(*theirs[:2], visible).logsumexp(-1)[0])


def test_backward_over_a_part_of_the_keys_as_in_ring_attention():
    query, key, value = random(2, 10, 2, 8)
    out, lse = fmha.memory_efficient_attention_forward_requires_grad(query, key, value)
    parts = [
        fmha.memory_efficient_attention_backward(torch.ones_like(out), out, lse, query, *part)
        for part in zip(key.split(6, 1), value.split(6, 1), strict=True)
    ]
    theirs = [exact(tensor).requires_grad_() for tensor in (query, key, value)]
    want = torch.autograd.grad(reference.attention(*theirs).sum(), theirs)
    assert_close(parts[0][0] + parts[1][0], want[0])
    assert_close(torch.cat([parts[0][1], parts[1][1]], 1), want[1])


@has_partial
@pytest.mark.parametrize("dimensions", [4, 5])
def test_partial_attention(dimensions):
    query, key, value = inputs_for(2, 5, 9, HEADS[dimensions], torch.bfloat16)
    out, lse = fmha.memory_efficient_attention_partial(query, key, value)
    assert out.dtype == lse.dtype == torch.float32
    assert_close(out, reference.attention(*map(exact, (query, key, value))))
    assert_close(lse, reference.scores(exact(query), exact(key)).logsumexp(-1))


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize(
    "make_bias",
    [
        lambda n: None,
        lambda n: classes.LowerTriangularFromBottomRightMask(),
        lambda n: classes.LocalAttentionFromBottomRightMask(100, 5),
        lambda n: classes.BlockDiagonalCausalMask.from_seqlens([n - 77, 77], [n, n]),
        lambda n: classes.LowerTriangularMask().add_bias(torch.randn(2 * n).expand(1, 1, n, 2 * n)),
    ],
)
def test_training_keeps_nothing_quadratic_and_makes_nothing_large(make_bias, dropout):
    from torch.utils._python_dispatch import TorchDispatchMode

    length, saved, made = 1024, {}, []

    class Allocations(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            made.append(result.untyped_storage().nbytes() if type(result) is torch.Tensor else 0)
            return result

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()  # views share their memory
        return tensor

    inputs = [tensor.requires_grad_() for tensor in inputs_for(1, length, 2 * length, (1,), torch.float32)]
    bias, all_scores = make_bias(length), length * 2 * length * 4
    with mock.patch.object(chunked, "SCORES_PER_CHUNK", 1 << 17), Allocations():
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            out = attention(*inputs, bias, dropout)
        out.sum().backward()
    assert 0 < sum(saved.values()) < all_scores / 8
    assert max(made) < all_scores / 8
