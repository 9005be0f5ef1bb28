"""xformers 0.0.36 without mslk. The values of what is supplied are tested with all the others."""

import importlib
import sys

import pytest
import torch
import xformers.ops as xops

import gpuguard
from tests.attention import reference
from tests.attention.reference import assert_close, assert_matches, exact, random

pytestmark = [pytest.mark.stack("2.16"), pytest.mark.usefixtures("seeded_torch")]


def test_every_missing_attention_name_is_supplied_in_silence():
    assert [name for name, module in xops._MSLK_NAMES.items() if module == ".fmha" and not hasattr(xops, name)] == []
    assert importlib.import_module("xformers.ops.fmha.attn_bias").BlockDiagonalMask is xops.fmha.BlockDiagonalMask
    assert not xops.MemoryEfficientAttentionFlashAttentionOp[0].is_available()
    assert not hasattr(xops, "rope_padded")
    assert gpuguard.report()["events"] == []


def test_the_first_call_says_how_to_get_the_real_one():
    xops.memory_efficient_attention(*random(1, 4, 2, 8), op=xops.MemoryEfficientAttentionCutlassOp)
    (event,) = gpuguard.report()["events"]
    assert (event["code"], event["action"]) == ("xformers-dependency", "fell-back")
    assert event["fix"].endswith(f"mslk --index-url https://download.pytorch.org/whl/{torch.__version__.split('+')[1]}")


@pytest.mark.parametrize("mode", ["strict", "repair"])
def test_without_fallbacks_it_stays_missing(mode):
    taken_earlier = xops.memory_efficient_attention
    gpuguard.configure(mode=mode)
    assert not hasattr(xops, "memory_efficient_attention")
    assert not hasattr(xops.fmha.attn_bias, "BlockDiagonalMask")
    for use in (lambda: xops.memory_efficient_attention, lambda: taken_earlier(*random(1, 4, 2, 8))):
        with pytest.raises(gpuguard.GuardError, match="xformers-dependency"):
            use()


def test_uninstalling_takes_it_all_away():
    gpuguard.uninstall()
    with pytest.raises(AttributeError, match="mslk could not be imported"):
        xops.memory_efficient_attention  # noqa: B018
    assert "xformers.ops.fmha.attn_bias" not in sys.modules


X = torch.zeros(1, 4, 2, 8)


@pytest.mark.parametrize(
    ("error", "make_arguments"),
    [
        (ValueError, lambda: (X, X.half(), X)),
        (ValueError, lambda: (X, X[0], X)),
        (ValueError, lambda: (X, X[:, :, :1], X[:, :, :1])),
        (ValueError, lambda: (X, X, X[:, :2])),
        (ValueError, lambda: (X, X, X, torch.zeros(4, 4))),
        (ValueError, lambda: (X, X, X, None, -0.1)),
        (ValueError, lambda: (X, X, X, xops.fmha.BlockDiagonalMask.from_seqlens([2, 3]))),
        (ValueError, lambda: (*[X.expand(2, -1, -1, -1)] * 3, xops.fmha.BlockDiagonalMask.from_seqlens([4, 4]))),
        (RuntimeError, lambda: (X, X, X, torch.zeros(1, 2, 4, 4).half())),
        (RuntimeError, lambda: (X, X, X, None, 0.0, "0.5")),
        (RuntimeError, lambda: (xops.fmha.BlockDiagonalMask.from_seqlens([4], [2]).make_local_attention(2),)),
        (NotImplementedError, lambda: (X, X, X, xops.AttentionBias())),
    ],
)
def test_invalid_inputs_raise_the_class_that_xformers_does(error, make_arguments):
    with pytest.raises(error):
        xops.memory_efficient_attention(*make_arguments())


def test_packing_and_unpacking_a_list_of_batches():
    batches = [torch.randn(2, 3, 2, 8), torch.randn(1, 5, 2, 8)]
    mask, packed = xops.fmha.BlockDiagonalMask.from_tensor_list(batches)
    outs = mask.split(xops.memory_efficient_attention(packed, packed, packed, mask))
    for out, batch in zip(outs, batches, strict=True):
        assert_close(out, reference.attention(*[exact(batch)] * 3))


def test_partial_results_merge():
    query, key, value = random(2, 9, 2, 8)
    parts = zip(key.split(4, 1), value.split(4, 1), strict=True)
    outs, lses = zip(*(xops.fmha.memory_efficient_attention_partial(query, *part) for part in parts), strict=True)
    out, lse = xops.fmha.merge_attentions(outs, lses)
    assert_close(out, reference.attention(*map(exact, (query, key, value))))
    assert_close(lse, reference.scores(exact(query), exact(key)).logsumexp(-1))


@pytest.mark.parametrize(
    ("make_bias", "visible"),
    [
        (lambda: xops.LowerTriangularMask(), reference.causal(6)),
        (
            lambda: xops.fmha.attn_bias.BlockDiagonalCausalMask.from_seqlens([2, 4]),
            torch.block_diag(reference.causal(2), reference.causal(4)),
        ),
    ],
)
def test_it_compiles_whole_with_the_bias_made_inside(make_bias, visible):
    model = torch.compile(
        lambda *qkv: xops.memory_efficient_attention(*qkv, make_bias()), backend="aot_eager", fullgraph=True
    )
    assert_matches(model, random(1, 6, 2, 8), lambda *qkv: reference.attention(*qkv, visible=visible))
