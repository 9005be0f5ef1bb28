"""The attention fallbacks' memory and time on the CPU, and what the guards add to a call.

python benchmarks/attention.py [packed one_sequence after_a_fallback flash_time flash_memory]
python tests/simgpu/simgpu --gpu rtx4090 --no-compute -- python benchmarks/attention.py healthy healthy_flash

The first three and `healthy` need xformers. `healthy_flash` needs a flash-attn that loads.
"""

import contextlib
import functools
import itertools
import logging
import os
import random
import statistics
import sys
import time

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

os.environ["GPUGUARD_PROVIDE"] = "flash_attn,sageattention"  # an installed package still comes first

import gpuguard
from gpuguard._integrations.sdpa import fallback as sdpa_fallback
from gpuguard._packages.xformers import fallback as xformers_fallback

with contextlib.suppress(ModuleNotFoundError):
    from xformers.ops import fmha

TOKENS = (4_000, 40_000)
KERNELS = {"fused": contextlib.nullcontext, "math only": functools.partial(sdpa_kernel, SDPBackend.MATH)}


def seconds(call, repeats=1):
    start = time.process_time()
    for _ in range(repeats):
        call()
    return time.process_time() - start


def ratio(measure, baseline, rounds):
    """The median over alternating rounds, after one to warm up."""
    return statistics.median([measure() / baseline() for _ in range(rounds + 1)][1:])


def peak_mib(call):
    """The most that torch's allocator holds during the call, beyond what it held before."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        call()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns()))) / 2**20


def step(attend, inputs, is_training):
    if not is_training:
        return attend(*inputs)
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    return torch.autograd.grad(attend(*inputs), inputs, inputs[0].detach())


def document_lengths(tokens):
    draw, lengths = random.Random(0), []
    while (left := tokens - sum(lengths)) > 0:
        lengths.append(min(left, draw.randint(128, 896)))
    return lengths


def by_hand(query, key, value, lengths):
    documents = zip(*(tensor.transpose(1, 2).split(lengths, 2) for tensor in (query, key, value)), strict=True)
    return torch.cat([sdpa(*document, is_causal=True).transpose(1, 2) for document in documents], 1)


def packed():
    print("\n| SDPA's kernel | pass | tokens | peak MiB | by hand | time / by hand |\n|---|---|---|---|---|---|")
    for (kernel, only), is_training, tokens in itertools.product(KERNELS.items(), (False, True), TOKENS):
        lengths, inputs = document_lengths(tokens), torch.randn(3, 1, tokens, 4, 64).unbind()
        bias = fmha.attn_bias.BlockDiagonalCausalMask.from_seqlens(lengths).to(torch.device("cpu"))
        ours, theirs = (
            functools.partial(step, attend, inputs, is_training)
            for attend in (
                functools.partial(fmha.memory_efficient_attention, attn_bias=bias),
                functools.partial(by_hand, lengths=lengths),
            )
        )
        with only():
            torch.testing.assert_close(ours(), theirs(), rtol=1e-4, atol=1e-4)
            slowdown = ratio(functools.partial(seconds, ours), functools.partial(seconds, theirs), 5)
            cells = [f"{peak_mib(ours):.0f}", f"{peak_mib(theirs):.0f}", f"{slowdown:.2f}"]
        print("|", " | ".join([kernel, "training" if is_training else "forward", f"{tokens:,}", *cells]), "|")


def one_sequence():
    """Where SDPA would hold all the scores: 6 GiB of them, at the larger size."""
    causal = functools.partial(fmha.memory_efficient_attention, attn_bias=fmha.LowerTriangularMask())
    print()
    for tokens in TOKENS:
        with KERNELS["math only"]():
            peak = peak_mib(functools.partial(step, causal, torch.randn(3, 1, tokens, 1, 64).unbind(), True))
        print(f"{peak:6.0f}  peak MiB, training on one sequence of {tokens:,} tokens, math only")


def after_a_fallback():
    """The guard's part is the same for each call, so its share depends on the size."""
    sites = {
        "sdpa": (sdpa, lambda *qkv: sdpa_fallback.attention(sdpa_fallback.Call(*qkv))),
        "xformers": (fmha.memory_efficient_attention, lambda *qkv: xformers_fallback.attention(fmha.Inputs(*qkv))),
    }
    print()
    for (site, pair), tokens in itertools.product(sites.items(), (128, 256, 512)):
        gpuguard.uninstall()
        gpuguard.configure(force=site)
        gpuguard.install()
        inputs = torch.randn(3, 1, tokens, 8, 64)
        qkv = (inputs.transpose(2, 3) if site == "sdpa" else inputs).unbind()
        guarded, direct = (functools.partial(seconds, functools.partial(attend, *qkv), 3) for attend in pair)
        print(f"{ratio(guarded, direct, 101):6.3f}  {site} after a fallback / that fallback itself, {tokens} tokens")
    gpuguard.configure(force="")


def heads_first(function):
    return lambda *qkv, **options: function(*(t.transpose(1, 2) for t in qkv), **options).transpose(1, 2).contiguous()


def flash_cases():
    """Each has a name, its inputs, our call and the same by hand. A mask is made beforehand, outside the timing."""
    import flash_attn
    from sageattention import sageattn

    flash, plain = flash_attn.flash_attn_func, heads_first(sdpa)
    q, k, v = qkv = torch.randn(3, 1, 2048, 4, 64).unbind()
    ahead = torch.arange(2048) - torch.arange(2048)[:, None]
    window, slopes = (ahead <= 0) & (ahead >= -512), 0.5 ** torch.arange(2.0, 10, 2)
    alibi = (slopes[:, None, None] * ahead).masked_fill(ahead > 0, -torch.inf)[None]
    causal = functools.partial(flash, causal=True)
    yield "causal", qkv, causal, functools.partial(plain, is_causal=True)
    yield (
        "with log-sum-exp",
        qkv,
        lambda *t: causal(*t, return_attn_probs=True)[0],
        functools.partial(plain, is_causal=True),
    )
    yield (
        "grouped heads",
        (q, k[:, :, :1], v[:, :, :1]),
        causal,
        lambda q, *kv: plain(q, *(t.repeat_interleave(4, 2) for t in kv), is_causal=True),
    )
    yield "the last 768 queries", (q[:, -768:], k, v), causal, functools.partial(plain, attn_mask=ahead[-768:] <= 0)
    yield (
        "a window of 512",
        qkv,
        functools.partial(flash, window_size=(512, 0)),
        functools.partial(plain, attn_mask=window),
    )
    yield "ALiBi", qkv, functools.partial(causal, alibi_slopes=slopes), functools.partial(plain, attn_mask=alibi)

    lengths = document_lengths(8000)
    starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    documents = torch.randn(3, 1, 8000, 4, 64).unbind()

    def packed(*qkv):
        return flash_attn.flash_attn_varlen_func(*(t.squeeze(0) for t in qkv), starts, starts, 896, 896, causal=True)[
            None
        ]

    def padded(*qkv):
        batch = [torch.nn.utils.rnn.pad_sequence(t[0].split(lengths), batch_first=True) for t in qkv]
        return torch.cat([row[:n] for row, n in zip(plain(*batch, is_causal=True), lengths, strict=True)])[None]

    yield "packed, against a loop", documents, packed, functools.partial(by_hand, lengths=lengths)
    yield "packed, against padding", documents, packed, padded
    yield "sageattn", [t.transpose(1, 2).contiguous() for t in qkv], sageattn, sdpa

    for heads, size in (8, 128), (4, 64):
        yield f"decoding, {heads} heads of {size}", *decoding(flash_attn.flash_attn_with_kvcache, plain, heads, size)


def decoding(with_kvcache, plain, heads, size):
    cache, held = torch.randn(2, 8, 4096, heads, size), torch.arange(2048, 4096, 256, dtype=torch.int32)

    def decode(q, k, v):
        rows = []
        for row, n in enumerate(held.tolist()):
            cache[0, row, n], cache[1, row, n] = k[row, 0], v[row, 0]
            rows.append(plain(q[row, None], *cache[:, row, None, : n + 1]))
        return torch.cat(rows)

    def decode_by_flash(q, k, v):
        return with_kvcache(q, *cache, k, v, cache_seqlens=held)

    return torch.randn(3, 8, 1, heads, size).unbind(), decode_by_flash, decode


def flash_time():
    gpuguard.configure(force="flash_attn,sageattention")
    print("\n| call | forward | training |\n|---|---|---|")
    for name, inputs, *pair in flash_cases():
        cells = []
        for is_training in (False,) if name.startswith("decoding") else (False, True):
            ours, theirs = (functools.partial(step, attend, inputs, is_training) for attend in pair)
            torch.testing.assert_close(ours(), theirs(), rtol=1e-3, atol=1e-3)
            cells.append(f"{ratio(functools.partial(seconds, ours), functools.partial(seconds, theirs), 5):.2f}")
        print("|", " | ".join([name, *cells]), "|")
    gpuguard.configure(force="")


def flash_memory():
    """One head's scores would take 16 MiB at the usual length, and 1.6 GiB at ten times that."""
    from flash_attn import flash_attn_func

    gpuguard.configure(force="flash_attn")
    cases = {
        "causal": {},
        "a window of 512": {"window_size": (512, 0)},
        "soft cap and ALiBi": {"softcap": 30.0, "alibi_slopes": torch.tensor([1e-4])},
    }
    print(
        "\n| peak MiB | forward, 2,048 | forward, 20,480 | training, 2,048 | training, 20,480 |\n|---|---|---|---|---|"
    )
    for name, options in cases.items():
        attend = functools.partial(flash_attn_func, causal=True, **options)
        peaks = [
            peak_mib(functools.partial(step, attend, torch.randn(3, 1, tokens, 1, 64).unbind(), is_training))
            for is_training, tokens in itertools.product((False, True), (2048, 20480))
        ]
        print("|", " | ".join([name, *(f"{peak:.0f}" for peak in peaks)]), "|")
    gpuguard.configure(force="")


def in_mode(mode, call):
    gpuguard.configure(mode=mode)
    call()
    return seconds(call, 100)


def healthy():
    """Where no kernel computes anything, only the host's time is left, which is the worst case for the ratio."""
    inputs = torch.randn(3, 1, 16, 2, 64).half().cuda().unbind()
    torch.autograd.set_multithreading_enabled(False)
    for is_training, bias in itertools.product((False, True), (None, fmha.LowerTriangularMask())):
        attend = functools.partial(fmha.memory_efficient_attention, attn_bias=bias)
        call = functools.partial(step, attend, inputs, is_training)
        slowdown = ratio(functools.partial(in_mode, "fallback", call), functools.partial(in_mode, "off", call), 41)
        print(f"{slowdown:6.3f}  {'training' if is_training else 'forward'}, {type(bias).__name__} / guard off")
    assert gpuguard.report()["events"] == []


def healthy_flash():
    from flash_attn import flash_attn_func

    inputs, files = torch.randn(3, 1, 16, 2, 64).half().cuda().unbind(), []
    guarded, bare = (
        functools.partial(function, *inputs) for function in (flash_attn_func, flash_attn_func.__wrapped__)
    )
    guarded()
    sys.setprofile(lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename))
    guarded()
    sys.setprofile(None)
    print(f"{sum(file.startswith(gpuguard.__path__[0]) for file in files):6}  frames of gpuguard's in a healthy call")
    slowdown = ratio(functools.partial(seconds, guarded, 100), functools.partial(seconds, bare, 100), 41)
    print(f"{slowdown:6.3f}  flash_attn_func / without the guard")
    assert gpuguard.report()["events"] == []


if __name__ == "__main__":
    logging.getLogger("gpuguard").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}")
    for name in sys.argv[1:] or ["packed", "one_sequence", "after_a_fallback", "flash_time", "flash_memory"]:
        globals()[name]()
