"""xformers on simulated cards, with its own dispatch and the host code of its own kernels."""

import contextlib
import functools
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import xformers
from torch.utils.checkpoint import checkpoint
from xformers.ops import fmha
from xformers.ops import memory_efficient_attention as attention

import gpuguard
from gpuguard._packages.xformers import faults, guard
from tests.attention import reference
from tests.attention.reference import assert_close, assert_matches, exact, random
from tests.jobs.attention_support import (
    NO_DTYPE,
    UNSUPPORTED,
    WRONG_ARCH,
    Kernels,
    assert_fails_as_without_the_guard,
    card,
    compiled,
    configured,
    our_frames,
    refuses,
    reports,
    uninstalled,
)

FLASH, CUTLASS = fmha.MemoryEfficientAttentionFlashAttentionOp, fmha.MemoryEfficientAttentionCutlassOp
CAUSAL = fmha.LowerTriangularMask()
STARTED_BY_IMPORT = torch.cuda.is_initialized()
if torch.__version__ < "2.2":  # its flash backend packs the batch, which the simulator cannot compute
    torch.backends.cuda.enable_flash_sdp(False)
causal_reference = functools.partial(reference.attention, visible=reference.causal(16))


def inputs_on(name, dtype=torch.float16, size=64):
    return random(1, 16, 2, size, dtype=dtype, device=card(name) if name else "cpu")


def causal(query, key, value):
    return attention(query, key, value, CAUSAL)


def packed_on(device, lengths):
    bias = fmha.attn_bias.BlockDiagonalCausalMask.from_seqlens(lengths)
    visible = torch.block_diag(*map(reference.causal, lengths))
    return bias.to(torch.device(device)), functools.partial(reference.attention, visible=visible)


@contextlib.contextmanager
def forgetting_afterwards():
    def forget():
        guard._plans.clear()
        faults.notice_for.cache_clear()
        faults._seen_to_fail.clear()

    forget()
    try:
        yield
    finally:
        forget()


# ---- A healthy card ----


def cuda_is_not_started_early():
    with reports(UNSUPPORTED, "fell-back"):
        assert_matches(attention, inputs_on(None, torch.float32))
    # Some releases start it themselves, as they are imported.
    assert torch.cuda.is_initialized() == STARTED_BY_IMPORT


def a_healthy_call_is_left_alone():
    inputs = inputs_on("3060")
    with reports(), configured(mode="strict"):
        with Kernels() as guarded:
            out = assert_matches(attention, inputs)
        assert our_frames(lambda: attention(*inputs)) != []
        assert our_frames(lambda: attention(*inputs)) == ["guarded"]
        learning = [tensor.clone().requires_grad_() for tensor in inputs]
        attention(*learning).sum().backward()
        with torch.autograd.set_multithreading_enabled(False):
            assert our_frames(lambda: attention(*learning).sum().backward()) == ["guarded"] * 2  # one a pass
    with uninstalled(), Kernels() as unguarded:
        assert torch.equal(assert_matches(attention, inputs), out)
        assert our_frames(lambda: attention(*inputs)) == []
    assert guarded.names == unguarded.names


def what_xformers_ignores_in_training_is_no_fault():
    """Where it runs a call although an operator would object to it, the guard has no objection either."""

    def outcome(is_deterministic, **options):
        torch.manual_seed(0)
        inputs = [tensor.requires_grad_() for tensor in inputs_on("3060")]
        with mock.patch.object(torch, "are_deterministic_algorithms_enabled", return_value=is_deterministic):
            out = attention(*inputs, **options)
            return [out, *torch.autograd.grad(out.sum(), inputs)]

    for call in (
        functools.partial(outcome, False, output_dtype=torch.float32),
        functools.partial(outcome, True, p=0.1),
    ):
        with reports(), forgetting_afterwards():
            guarded = call()
        with uninstalled():
            torch.testing.assert_close(guarded, call(), rtol=0, atol=0)


def a_recomputed_call_drops_the_same_weights():
    """Only with gradients does this layout lack an operator. A reentrant checkpoint first runs without them."""
    query, key, value = (t.requires_grad_() for t in random(1, 16, 2, 2, 64, dtype=torch.float16, device=card("3060")))
    out = checkpoint(lambda *qkv: attention(*(t * 1 for t in qkv), p=0.5), query, key, value, use_reentrant=True)
    out.backward(out.detach())
    # The output is linear in the values, so this holds only if both runs dropped the same weights.
    assert (value.grad.float() * value).sum().item() == pytest.approx(out.float().square().sum().item(), rel=5e-3)


def mistakes_surface_on_every_card():
    for name, dtype in (("3060", torch.float16), ("T4", torch.bfloat16), (None, torch.float32)):
        x = inputs_on(name, dtype)[0]
        attention(x, x, x)
        attention(x, x, x, x.new_zeros(1, 2, 16, 16))
        mistakes = [
            (x, x.double(), x),
            (x, x, x.double()),
            (x, x, x[:, :8]),
            (x, x[0], x),
            (x.long(), x.long(), x.long()),
            (x, x, None),
            (x, x, x, x.new_zeros(1, 2, 16, 8)),
            (x, x, x, x.new_zeros(1, 2, 16, 16).bool()),
            (x, x, x, x.new_zeros(1, 2, 16, 16).double()),
            (x, x, x, "causal"),
            (x, x, x, None, 1.5),
            (x, x, x, None, 0.0, "0.5"),
        ]
        for arguments in mistakes:
            assert_fails_as_without_the_guard(functools.partial(attention, *arguments))
        for options in ({"op": ("flash", None)}, {"output_dtype": torch.int32}):
            assert_fails_as_without_the_guard(functools.partial(attention, x, x, x, **options))
    assert_fails_as_without_the_guard(functools.partial(attention, x, x, x, op=CUTLASS[::-1]))


def a_forced_site_runs_no_kernel_of_xformers():
    inputs = inputs_on("3060")
    attention(*inputs)
    with configured(force="xformers", mode="strict"), reports("forced-fallback", "fell-back"), Kernels() as kernels:
        assert_matches(causal, inputs, causal_reference)
    assert all(name.startswith("aten._scaled_dot_product") for name in kernels.names)
    with reports():
        attention(*inputs)


def valid_inputs_that_no_operator_takes():
    with reports(UNSUPPORTED, "fell-back"):
        assert_matches(attention, inputs_on("3060", size=5))
        assert_matches(attention, inputs_on("3060", torch.float64))
        misaligned = random(1, 2, 5, 5, dtype=torch.float16, device=card("3060"), count=1)
        assert_matches(attention, [*(tensor[:, :5] for tensor in inputs_on("3060")), *misaligned])


def a_missing_backward_operator_is_noticed_before_the_forward_pass():
    inputs = random(1, 16, 2, 2, 64, dtype=torch.float16, device=card("3060"))
    with reports():
        attention(*inputs)
    with reports(UNSUPPORTED, "fell-back"), Kernels() as kernels:
        assert_matches(attention, inputs)
    assert all(name.startswith("aten._scaled_dot_product") for name in kernels.names)


# ---- Turing ----


def bfloat16_falls_back_on_the_old_card_alone():
    with reports(NO_DTYPE, "fell-back"):
        assert_matches(causal, inputs_on("T4", torch.bfloat16), causal_reference)
    with reports():
        assert_matches(causal, inputs_on("3060", torch.bfloat16), causal_reference)
        assert_matches(causal, inputs_on("T4"), causal_reference)


def each_mode_and_switch():
    inputs = inputs_on("T4", torch.bfloat16)
    attention(*inputs)
    for mode in ("strict", "repair"):
        with configured(mode=mode), refuses(NO_DTYPE, NotImplementedError):
            attention(*inputs)
        with refuses(NO_DTYPE, NotImplementedError), gpuguard.guard(mode=mode):
            attention(*inputs)
    for unguarded in (configured(mode="off"), configured(disable="xformers"), gpuguard.guard(mode="off")):
        with unguarded, reports(), pytest.raises(NotImplementedError, match="No operator found"):
            attention(*inputs)


def a_named_operator_that_the_card_lacks_is_replaced():
    with configured(mode="repair"), reports(WRONG_ARCH, "repaired"):
        assert_matches(functools.partial(attention, op=FLASH), inputs_on("T4"))
        assert_matches(functools.partial(attention, op=(CUTLASS[0], FLASH[1])), inputs_on("T4"))
    with configured(mode="strict"), refuses(WRONG_ARCH, ValueError):
        attention(*inputs_on("T4"), op=FLASH)


def what_cannot_be_matched_is_refused():
    class Alibi(fmha.AttentionBias):
        pass

    query, key, _ = inputs_on(None)
    for arguments in ((query, key, key, Alibi()), (query, key.int(), key.int())):
        with reports(UNSUPPORTED, "raised"), pytest.raises(NotImplementedError, match="No operator found") as caught:
            attention(*arguments)
        assert "cannot match" in caught.value.__notes__[0]


def threads_share_one_diagnosis_and_no_tensor_is_kept():
    inputs = inputs_on("T4", torch.bfloat16, size=24)
    with reports(NO_DTYPE, "fell-back"), ThreadPoolExecutor(16) as pool:
        for out in pool.map(lambda _, qkv=inputs: attention(*qkv), range(16)):
            assert_close(out, reference.attention(*map(exact, inputs)))
    assert [event["count"] for event in gpuguard.report()["events"]] == [16]
    query = weakref.ref(inputs.pop(0))
    gc.collect()
    assert query() is None


def plans_do_not_pile_up():
    with mock.patch.object(guard._plans, "_limit", 4), forgetting_afterwards():
        for length in range(1, 12):
            attention(*random(1, length, 2, 8))
            assert 0 < len(guard._plans) <= 4


# ---- Wheels that do not fit ----


def built_for(architectures):
    return mock.patch.dict(xformers._cpp_lib._build_metadata.build_env, TORCH_CUDA_ARCH_LIST=architectures)


def cutlass_from_an_older_cards_ptx_is_never_launched():
    with built_for("7.5+PTX"), forgetting_afterwards():
        with reports(WRONG_ARCH, "fell-back"), Kernels() as kernels:
            assert_matches(attention, inputs_on("3060"))
        assert not any(name.startswith("xformers") for name in kernels.names)
        with reports():
            attention(*inputs_on("T4"))


@contextlib.contextmanager
def without_an_image(op, on_launch):
    """With no list of architectures, only the launch can tell. The simulator reads the real one from the binary."""

    def launch(*_, **__):
        on_launch()
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    with built_for(None), forgetting_afterwards(), mock.patch.object(op, "apply", launch):
        yield


def a_kernel_that_is_missing_at_run_time_is_tried_once():
    inputs = [tensor[:, :, 0] for tensor in inputs_on("3060")]
    for op in FLASH:
        with without_an_image(op, launch := mock.Mock()), reports(WRONG_ARCH, "repaired"):
            for _ in range(2):
                assert_matches(attention, inputs)
        assert launch.call_count == 1
    out, lse = fmha.memory_efficient_attention_forward_requires_grad(*inputs)
    by_hand = functools.partial(fmha.memory_efficient_attention_backward, torch.ones_like(out), out, lse, *inputs)
    wanted = by_hand()
    with without_an_image(FLASH[1], mock.Mock()), reports(WRONG_ARCH, "repaired"):
        torch.testing.assert_close(by_hand(), wanted)


def threads_that_fail_together_all_go_on():
    inputs = inputs_on("3060")
    with without_an_image(FLASH[0], threading.Barrier(4, timeout=60).wait), ThreadPoolExecutor(4) as pool:
        for out in pool.map(lambda _: attention(*inputs), range(4)):
            assert_close(out, reference.attention(*map(exact, inputs)))


def blackwell_keeps_a_fused_kernel():
    for size in (64, 32):  # at 32, FlashAttention-3 has no backward operator
        with configured(mode="repair"), reports(WRONG_ARCH, "repaired"), Kernels() as kernels:
            assert_matches(causal, inputs_on("5080", size=size), causal_reference)
        assert kernels.names == {"xformers_flash.flash_fwd", "xformers_flash.flash_bwd"}
    with reports():
        attention(*inputs_on("5080", torch.float32))
    with configured(mode="strict"), refuses(WRONG_ARCH):
        attention(*inputs_on("5080"))


def blackwell_is_saved_from_the_backward_operator_too():
    inputs = inputs_on("5080")
    with reports(WRONG_ARCH, "repaired"):
        assert_matches(functools.partial(attention, op=(FLASH[0], None)), inputs)
        out, lse = fmha.memory_efficient_attention_forward_requires_grad(*inputs)
        gradients = fmha.memory_efficient_attention_backward(torch.ones_like(out), out, lse, *inputs)
    theirs = [exact(tensor).requires_grad_() for tensor in inputs]
    for got, want in zip(gradients, torch.autograd.grad(reference.attention(*theirs).sum(), theirs), strict=True):
        assert_close(got, want)


def a_release_that_rules_blackwell_out_falls_back():
    with reports(WRONG_ARCH, "fell-back"):
        assert_matches(causal, inputs_on("5080", torch.float32), causal_reference)
    with reports():
        assert_matches(causal, inputs_on("5080"), causal_reference)


def an_extension_for_another_torch_falls_back():
    with reports("extension-abi-mismatch", "fell-back"):
        assert_matches(causal, inputs_on("3060"), causal_reference)


def it_runs_where_torch_lacks_the_card():
    inputs = random(1, 16, 2, 64, dtype=torch.float16, device="cuda")
    bias, expected = packed_on("cuda", [5, 11])
    assert_matches(lambda *qkv: attention(*qkv, bias), inputs, expected)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION):
        out = torch.nn.functional.scaled_dot_product_attention(*(tensor.transpose(1, 2) for tensor in inputs))
    assert_close(out.transpose(1, 2), reference.attention(*map(exact, inputs)))


# ---- torch.compile ----


def graph_breaks(function, *inputs):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    graphs = []
    torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)(*inputs)
    operators = [str(node.target) for graph in graphs for node in graph.graph.nodes if node.users]
    return sum(torch._dynamo.utils.counters["graph_break"].values()), operators


def compiling_a_healthy_call_gives_the_same_graphs():
    inputs = inputs_on("3060")
    learning = [tensor.clone().requires_grad_() for tensor in inputs]
    for op, qkv in ((None, inputs), (None, [t[:, :, 0] for t in learning]), (FLASH, learning)):

        def model(query, key, value, op=op):
            return attention(query * 2, key, value, op=op) + 1

        with reports():
            guarded = graph_breaks(model, *qkv)
        with uninstalled():
            unguarded = graph_breaks(model, *qkv)
        assert guarded[0] <= unguarded[0], (guarded, unguarded)
        assert unguarded[0] or guarded == unguarded, (guarded, unguarded)


def the_fallback_compiles_whole():
    inputs = inputs_on("T4", torch.bfloat16)
    with reports(NO_DTYPE, "fell-back"):
        assert_matches(compiled(lambda *qkv: causal(*qkv)), inputs, causal_reference)
        bias = random(1, 2, 16, 16, dtype=torch.bfloat16, device=card("T4"))[0]
        assert_matches(compiled(lambda *qkv: attention(*qkv), dynamic=True), [*inputs, bias])
        assert_matches(compiled(lambda *qkv: attention(*qkv)), [tensor[:, :, 0] for tensor in inputs])
        model = compiled(lambda q, k, v, bias: attention(q, k, v, bias))
        for lengths in ([5, 11], [9, 7]):
            bias, expected = packed_on(card("T4"), lengths)
            assert_matches(functools.partial(model, bias=bias), inputs, expected)


def the_fallback_compiles_in_pieces():
    """Dynamo cannot trace the dispatch of these releases, with or without the guard."""
    with reports(NO_DTYPE, "fell-back"):
        model = compiled(lambda *qkv: causal(*qkv) * 1, fullgraph=False)
        assert_matches(model, inputs_on("T4", torch.bfloat16), causal_reference)


def the_repair_compiles_whole():
    with reports(WRONG_ARCH, "repaired"):
        assert_matches(compiled(lambda *qkv: causal(*qkv)), inputs_on("5080"), causal_reference)
        compiled(lambda *qkv: attention(*qkv, op=FLASH))(*inputs_on("T4"))
    with reports(WRONG_ARCH, "fell-back"):  # Dynamo fails on the backward pass of the operator that is left
        assert_matches(compiled(lambda *qkv: attention(*qkv, op=FLASH)), inputs_on("T4"))


def a_compiled_call_obeys_the_mode():
    inputs = inputs_on("T4", torch.bfloat16)
    model = compiled(lambda *qkv: attention(*qkv))
    with configured(mode="strict"), refuses(NO_DTYPE, NotImplementedError):
        model(*inputs)
    with reports(NO_DTYPE, "fell-back"):
        model(*inputs)
    strict = gpuguard.guard(mode="strict")(lambda *qkv: attention(*qkv))
    with refuses(NO_DTYPE):
        compiled(lambda *qkv: strict(*qkv) + 1)(*inputs)


# ---- A real model ----


def a_unet_trains_identically_when_healthy_and_closely_when_not():
    from examples.diffusion import compare

    with reports():
        healthy, _ = compare(card("3060"), torch.float16)
    with configured(mode="off"):
        torch.testing.assert_close(compare(card("3060"), torch.float16)[0], healthy, rtol=0, atol=0)
    broken = [
        ("5080", torch.float16, WRONG_ARCH, "repaired", 1e-2),
        ("T4", torch.bfloat16, NO_DTYPE, "fell-back", 5e-2),
    ]
    for name, dtype, code, action, tolerance in broken:
        with reports(code, action):
            (losses, prediction), (plain_losses, plain) = compare(card(name), dtype)
        assert losses == pytest.approx(plain_losses, rel=tolerance)
        assert losses[-1] < 0.7 * losses[0]
        torch.testing.assert_close(prediction, plain, rtol=0, atol=tolerance * plain.abs().max().item())
