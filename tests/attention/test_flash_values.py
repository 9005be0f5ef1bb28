"""The fallbacks for FlashAttention and SageAttention against float64, over seeded random arguments, on the CPU."""

import math
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gpuguard
from gpuguard._attention import backends, chunked, fused
from gpuguard._attention.function_guard import guard
from gpuguard._attention.supplied import new_module
from gpuguard._packages.flash_attn import padding, rotary
from gpuguard._packages.flash_attn.stand_ins import for_a_framework
from gpuguard._packages.sageattention import stand_ins
from gpuguard._packages.sageattention.library import Sage
from tests.attention import flash_reference as flash
from tests.attention.reference import TOLERANCE, assert_close, assert_matches, attention, exact

pytestmark = pytest.mark.usefixtures("seeded_torch")
fa2, fa3 = (for_a_framework(is_flash_3=each)[1] for each in (False, True))


def sage(name):
    stand_ins.fill(module := new_module("sageattention"))
    library = Sage(module)
    library.unusable = stand_ins.why_missing
    return guard(library, name, getattr(module, name), None)


@pytest.fixture(params=["fused", "tiled", "chunked"])
def draws(request, monkeypatch):
    """Chunks and tiles are three rows high, so that small inputs have several."""
    monkeypatch.setattr(chunked, "SCORES_PER_CHUNK", 1)
    monkeypatch.setattr(chunked, "FEWEST_ROWS", 3)
    if request.param == "tiled":
        monkeypatch.setattr(fused, "TILE_ROWS", 3)
        monkeypatch.setattr(fused, "_ALIGNMENT", 3)
    if request.param == "chunked":
        monkeypatch.setattr(backends, "has_fused_kernel", lambda *_, **__: False)
    return [random.Random(f"{request.param} {seed}") for seed in range(40)]


def random_heads(draw):
    key_heads = draw.randint(1, 2)
    return key_heads * draw.randint(1, 3), key_heads, draw.choice([8, 20]), draw.choice(list(TOLERANCE))


def randn(dtype, *shape):
    return torch.randn(shape).to(dtype)


def assert_lse(got, want, dtype, blind=math.inf):
    assert got.dtype == torch.float32
    assert torch.equal(got == blind, want.isneginf())
    assert_close(got.nan_to_num(0, 0, 0), want.nan_to_num(0, 0, 0), torch.float32 if dtype == torch.float64 else dtype)


def shows_distances(options):
    """Whether the log-sum-exp is the documented one; see `test_causal_alibi_shifts_the_lse`."""
    return "alibi_slopes" not in options or not (options["causal"] or options.get("window_size", (0, 1))[1] == 0)


def test_batches(draws):
    for draw in draws:
        (heads, key_heads, size, dtype), count = random_heads(draw), draw.randint(1, 3)
        queries, keys = draw.randint(1, 12), draw.randint(1, 12)
        q, (k, v) = randn(dtype, count, queries, heads, size), randn(dtype, 2, count, keys, key_heads, size)
        options = flash.random_options(draw, count, heads, keys)
        with_lse = draw.random() < 0.5

        def attend(q, k, v, options=options, with_lse=with_lse, is_packed=draw.random() < 0.5):  # noqa: B008
            inputs = (q, torch.stack([k, v], 2)) if is_packed else (q, k, v)
            function = fa2.flash_attn_kvpacked_func if is_packed else fa2.flash_attn_func
            result = function(*inputs, **options, return_attn_probs=with_lse)
            if with_lse and shows_distances(options):
                want = flash.sequences(*map(exact, (q, k, v)), **options)[1]
                assert_lse(result[1].transpose(0, 1).flatten(1), want, q.dtype)
            return result[0] if with_lse else result

        out = assert_matches(attend, [q, k, v], lambda *qkv, options=options: flash.batch(*qkv, **options))
        assert out.is_contiguous()
        assert out.dtype == dtype


def test_packed_sequences(draws):
    for draw in draws:
        (heads, key_heads, size, dtype), count = random_heads(draw), draw.randint(1, 5)
        queries, keys = ([draw.choice([0, 1, 4, 4, 9]) for _ in range(count - 1)] + [4] for _ in "qk")
        spare, is_flash_3 = draw.choice([0, 3]), draw.random() < 0.3
        q, (k, v) = randn(dtype, sum(queries) + spare, heads, size), randn(dtype, 2, sum(keys), key_heads, size)
        options = flash.random_options(draw, count, heads, max(keys), with_alibi=not is_flash_3)
        lengths = (flash.starts(queries), flash.starts(keys), max(queries), torch.tensor(max(keys)))

        def wanted(q, k, v, queries=queries, keys=keys, options=options):
            return flash.sequences(q[: sum(queries)].split(queries), k.split(keys), v.split(keys), **options)

        def attend(*qkv, lengths=lengths, options=options, module=fa3 if is_flash_3 else fa2, **more):
            return module.flash_attn_varlen_func(*qkv, *lengths, **options, **more)

        total = sum(queries)
        assert_matches(lambda *qkv, n=total, f=attend: f(*qkv)[:n], [q, k, v], lambda *qkv, f=wanted: f(*qkv)[0])
        if shows_distances(options):
            lse = attend(q, k, v, return_attn_probs=True)[1][:, :total]
            assert_lse(lse, wanted(*map(exact, (q, k, v)))[1], dtype, -math.inf if is_flash_3 else math.inf)


def test_the_cache(draws):
    for draw in draws:
        (heads, key_heads, _, dtype), count, size = random_heads(draw), draw.randint(1, 3), 24
        is_paged, queries, added = draw.random() < 0.3, draw.randint(1, 4), draw.choice([0, 1, 4])
        capacity = 512 if is_paged else 16
        lengths = [draw.choice([254, 255, 300] if is_paged else [0, 5, 5, 12]) for _ in range(count)]
        q, (k, v) = randn(dtype, count, queries, heads, size), randn(dtype, 2, count, added, key_heads, size)
        options, given = flash.random_options(draw, count, heads, 16), {}
        caches = randn(dtype, *((2 * count + 1, 256) if is_paged else (count + 1, 16)), 2, key_heads, size)
        rows, padding = list(range(count)), [0] * count
        if is_paged:
            given["block_table"] = torch.randperm(len(caches))[: 2 * count].view(count, 2).int()
        elif draw.random() < 0.4:
            given["cache_batch_idx"] = torch.tensor(rows := draw.sample(range(count + 1), count), dtype=torch.int32)
        if not is_paged and draw.random() < 0.3:
            given["cache_leftpad"] = torch.tensor(padding := [draw.randint(0, n) for n in lengths], dtype=torch.int32)
        is_even = draw.random() < 0.4 and not any(padding)
        lengths = [lengths[0]] * count if is_even else lengths
        given["cache_seqlens"] = lengths[0] if is_even else torch.tensor(lengths, dtype=torch.int32)
        given |= {"k": k, "v": v} if added else {}
        qs, ks, interleaved = list(exact(q)), list(exact(k)), draw.random() < 0.5
        if added and draw.random() < 0.6:
            angles = 6 * torch.rand(capacity, 8)
            tables = angles.cos().to(dtype), angles.sin().to(dtype)
            given |= {"rotary_cos": tables[0], "rotary_sin": tables[1], "rotary_interleaved": interleaved}
            is_masked = options["causal"] or options.get("window_size", (-1, -1)) != (-1, -1)
            for i, n in enumerate(lengths):
                qs[i] = exact(flash.turn(qs[i], *tables, n + torch.arange(queries) * is_masked, interleaved).to(dtype))
                ks[i] = exact(flash.turn(ks[i], *tables, n + torch.arange(added), interleaved).to(dtype))

        wanted, seen = exact(caches).clone(), []
        for i, n in enumerate(lengths):
            at = torch.arange(n + added)
            entry, at = (given["block_table"][i].long()[at // 256], at % 256) if is_paged else (0 * at + rows[i], at)
            wanted[entry[n:], at[n:]] = torch.stack([ks[i], exact(v[i])], 1)
            seen.append(wanted[entry, at][padding[i] :])
        out, lse = fa2.flash_attn_with_kvcache(q, *caches.unbind(2), **given, **options, return_softmax_lse=True)
        want, want_lse = flash.sequences(qs, [t[:, 0] for t in seen], [t[:, 1] for t in seen], **options)
        assert_close(caches, wanted)
        assert_close(out.flatten(0, 1), want)
        if shows_distances(options):
            assert_lse(lse.transpose(0, 1).flatten(1), want_lse, dtype)


def test_causal_alibi_shifts_the_lse():
    """The kernel adds `slope * key`, which differs from `-slope * distance` by a constant in each row."""
    (q, k, v), slopes = torch.randn(3, 1, 6, 2, 8).unbind(), torch.rand(2)
    lse = fa2.flash_attn_func(q[:, 2:], k, v, causal=True, alibi_slopes=slopes, return_attn_probs=True)[1]
    documented = flash.sequences(*map(exact, (q[:, 2:], k, v)), slopes, causal=True)[1]
    assert_close(lse[0], documented + slopes[:, None] * torch.arange(2, 6))


def test_a_window_as_long_as_the_keys_is_none():
    q, k = torch.randn(1, 9, 1, 8), torch.randn(1, 2, 1, 8)
    assert_close(fa2.flash_attn_func(q, k, k, window_size=(-1, 2)), flash.batch(*map(exact, (q, k, k))))


def test_the_packed_forms():
    qkv, starts = torch.randn(1, 9, 3, 2, 8), flash.starts([9])
    forms = [
        lambda t: fa2.flash_attn_qkvpacked_func(t, 0.0, None, True),
        lambda t: fa2.flash_attn_varlen_qkvpacked_func(t[0], starts, 9, causal=True)[None],
        lambda t: fa2.flash_attn_varlen_kvpacked_func(t[0, :, 0], t[0, :, 1:], starts, starts, 9, 9, causal=True)[None],
        lambda t: fa3.flash_attn_qkvpacked_func(t, None, True),
        lambda t: fa3.flash_attn_qkvpacked_func(t.flatten(2, 3), causal=True, num_heads_q=2),
    ]
    for form in forms:
        assert_matches(form, [qkv], lambda t: flash.batch(*t.unbind(2), causal=True))


@pytest.mark.parametrize("options", [{}, {"window_size": (9, 3)}, {"alibi_slopes": torch.tensor([0.1, 0.2])}])
def test_dropout_drops_the_same_weights_in_both_passes(options):
    q, k, v = torch.randn(1, 32, 2, 32), torch.randn(1, 32, 1, 32), torch.eye(32).view(1, 32, 1, 32).requires_grad_()
    weights = fa2.flash_attn_func(q, k, v, 0.25, **options)  # the values are the identity
    whole = flash.batch(*map(exact, (q, k, v)), **options)
    assert_close(weights, whole * (weights != 0) / 0.75)
    assert 0.2 < 1 - (weights != 0).sum() / (whole != 0).sum() < 0.3
    assert_close(torch.autograd.grad(weights.sum(), v)[0][0, :, 0, 0], exact(weights).sum((0, 1, 2)))


def test_what_only_flash_3_has():
    q, k, v, qv = torch.randn(9, 2, 8), torch.randn(9, 1, 8), torch.randn(9, 1, 16), torch.randn(9, 2, 16)
    used = {"seqused_q": torch.tensor([2, 5]).int(), "seqused_k": torch.tensor([3, 1]).int()}
    starts = flash.starts([4, 5])
    out = fa3.flash_attn_varlen_func(q, k, v, starts, starts, 5, 5, qv=qv, **used)
    wide_q, wide_k = exact(torch.cat([q, qv], -1)), exact(torch.cat([k, v], -1))
    want = flash.sequences([wide_q[:2], wide_q[4:]], [wide_k[:3], wide_k[4:5]], [exact(v[:3]), exact(v[4:5])])[0]
    assert_close(torch.cat([out[:2], out[4:]]), want)

    pages, table = torch.zeros(2, 6, 2, 1, 8), torch.tensor([[5, 0, 3], [1, 4, 2]]).int()
    given = {"cu_seqlens_q": starts, "cu_seqlens_k_new": starts, "max_seqlen_q": 5, "cache_seqlens": 0}
    given["scheduler_metadata"] = fa3.get_scheduler_metadata(2, 5, 5, 2, 1, 8, starts[:2])
    out = fa3.flash_attn_with_kvcache(q, *pages, k, -k, page_table=table, causal=True, **given)
    assert_close(out, flash.sequences(*(exact(t).split([4, 5]) for t in (q, k, -k)), causal=True)[0])

    parts = [fa3.flash_attn_func(q[None], part, part, return_attn_probs=True) for part in k[None].split(5, 1)]
    out, _ = fa3.flash_attn_combine(torch.stack([o for o, _ in parts]), torch.stack([lse.mT for _, lse in parts]))
    assert_close(out, flash.batch(*(exact(t)[None] for t in (q, k, k))))


def test_what_cannot_be_matched_or_would_overflow_leaves_the_cache_alone():
    q, cache = torch.randn(2, 2, 1, 8), torch.zeros(2, 256, 1, 8)
    with pytest.raises(gpuguard.GuardError, match="attention_chunk"):
        fa3.flash_attn_with_kvcache(q, cache, cache, q, q, cache_seqlens=0, attention_chunk=2)
    with pytest.raises(gpuguard.GuardError, match="dropout mask"):
        fa2.flash_attn_func(q, q, q, 0.1, return_attn_probs=True)
    for outside in (
        {"cache_seqlens": torch.tensor([0, 255]).int()},
        {"cache_seqlens": 0, "cache_batch_idx": torch.tensor([0, -1]).int()},
        {"cache_seqlens": 0, "block_table": torch.tensor([[0], [2]]).int()},
    ):
        with pytest.raises(ValueError, match="KV cache"):
            fa2.flash_attn_with_kvcache(q, cache, cache, q, q, **outside)
    assert not cache.any()


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embeddings(interleaved):
    (cos, sin), offsets = torch.randn(2, 12, 3), torch.tensor([1, 4])

    def wanted(x, offsets=(0, 0), cos=cos, sin=sin):
        return torch.stack(
            [flash.turn(t, cos, sin, n + torch.arange(5), interleaved) for t, n in zip(x, offsets, strict=True)]
        )

    x, qkv = torch.randn(2, 5, 2, 8), torch.randn(2, 5, 3, 2, 8)
    assert_matches(
        lambda x: rotary.apply_rotary_emb(x, cos, sin, interleaved, False, offsets), [x], lambda x: wanted(x, offsets)
    )
    assert_matches(lambda x: rotary.apply_rotary_emb_torch(x, cos[:5], sin[:5], interleaved), [x], wanted)
    packed = rotary.apply_rotary_emb(x.flatten(0, 1), cos, sin, interleaved, False, offsets, flash.starts([5, 5]), 5)
    assert_close(packed, wanted(exact(x), offsets).flatten(0, 1))

    def turned(qkv, **tables):
        return torch.stack(
            [wanted(qkv[:, :, 0], (2, 2), **tables), wanted(qkv[:, :, 1], (2, 2), **tables), qkv[:, :, 2]], 2
        )

    assert_matches(lambda t: rotary.apply_rotary_emb_qkv_(t * 1, cos, sin, None, None, interleaved, 2), [qkv], turned)
    angles = torch.arange(7.0)[:, None] * 100 ** -(torch.arange(3) / 3)
    want = turned(exact(qkv), cos=angles.cos(), sin=angles.sin())
    rotary.RotaryEmbedding(6, 100, interleaved)(qkv[:, :, 0], qkv[:, :, 1:], seqlen_offset=2)
    assert_close(qkv, want)


def test_padding():
    x, mask = torch.randn(2, 4, 3), torch.tensor([[0, 1, 1, 1], [1, 1, 0, 0]])
    tokens, indices, starts, longest, used = padding.unpad_input(x, mask)
    assert (starts.tolist(), starts.dtype, longest, used.tolist()) == ([0, 3, 5], torch.int32, 3, [3, 2])
    assert torch.equal(tokens, x[mask.bool()])
    assert_matches(
        lambda x: padding.pad_input(padding.unpad_input(x, mask)[0], indices, 2, 4), [x], lambda x: x * mask[..., None]
    )
    _, indices, starts, longest = padding.unpad_input_for_concatenated_sequences(
        x, torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    )
    assert (indices.tolist(), starts.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


def test_sage(draws):
    functions = [sage(name) for name in stand_ins._SAGE_2 if name != "sageattn_varlen"]
    for draw in draws:
        heads, key_heads, size, dtype = random_heads(draw)
        is_causal, layout, function = draw.random() < 0.4, draw.choice(["HND", "NHD"]), draw.choice(functions)
        queries, keys = (7, 7) if is_causal else (draw.randint(1, 9), draw.randint(2, 9))
        q, (k, v) = randn(dtype, 2, queries, heads, size), randn(dtype, 2, 2, keys, key_heads, size)
        options = {"tensor_layout": layout, "is_causal": is_causal, "sm_scale": draw.choice([None, 0.3])}
        visible = torch.ones(queries, keys).tril().bool() if is_causal else None
        if not is_causal and draw.random() < 0.4:
            visible = options["attn_mask"] = (torch.rand(2, 1, 1, keys) < 0.5).index_fill(3, torch.tensor(0), True)

        def attend(*qkv, function=function, options=options, axis=2 if layout == "HND" else 1):
            out = function(*(t.transpose(1, axis) for t in qkv), **options)
            assert out.is_contiguous()
            return out.transpose(1, axis)

        def wanted(q, k, v, visible=visible, scale=options["sm_scale"], group=heads // key_heads):
            return attention(
                q, k.repeat_interleave(group, 2), v.repeat_interleave(group, 2), visible=visible, scale=scale
            )

        assert_matches(attend, [q, k, v], wanted)
        lse = function(q, k, v, "NHD", return_lse=True)[1]
        assert_lse(lse.transpose(0, 1).flatten(1), flash.sequences(*map(exact, (q, k, v)))[1], dtype)


def test_sage_on_packed_sequences():
    starts = flash.starts([3, 6]).long()
    assert_matches(
        lambda *qkv: sage("sageattn_varlen")(*qkv, starts, starts, 6, 6, True),
        list(torch.randn(3, 9, 2, 8)),
        lambda *qkv: flash.sequences(*(t.split([3, 6]) for t in qkv), causal=True)[0],
    )


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        {"window_size": (300, 300)},
        {"softcap": 2.0, "return_attn_probs": True},
        {"alibi_slopes": torch.ones(2), "dropout_p": 0.1},
    ],
)
def test_training_keeps_nothing_quadratic_and_makes_nothing_large(options, monkeypatch):
    saved, made = {}, []

    class Allocations(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            made.append(result.untyped_storage().nbytes() if type(result) is torch.Tensor else 0)
            return result

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    monkeypatch.setattr(chunked, "SCORES_PER_CHUNK", 1 << 17)
    monkeypatch.setattr(fused, "TILE_ROWS", 32)
    q, k = torch.randn(1, 1000, 2, 8, requires_grad=True), torch.randn(1, 3000, 1, 8, requires_grad=True)
    with Allocations():
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            out = fa2.flash_attn_func(q, k, k, **options)
        out[0].sum().backward()
    one_heads_scores = 1000 * 3000 * 4
    assert 0 < sum(saved.values()) < one_heads_scores / 8
    assert max(made) < one_heads_scores / 8


def test_a_gpu_gets_larger_chunks_than_the_cpu(monkeypatch):
    query = torch.empty(16, 4096, 64, device="meta")
    assert len(list(chunked._regions(query, query, chunked.Band()))) == 128
    monkeypatch.setattr(backends, "is_on_gpu", lambda _: True)
    for gibibytes, chunks in {8: 16, 80: 4}.items():
        monkeypatch.setattr(chunked, "_gpu_memory", lambda _, size=gibibytes << 30: size)
        assert len(list(chunked._regions(query, query, chunked.Band()))) == chunks
