"""torch's own attention on simulated cards."""

import contextlib
import functools
import warnings
from unittest import mock

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import gpuguard
from gpuguard._attention.backends import why_efficient_unsupported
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

EFFICIENT = {"aten._scaled_dot_product_efficient_attention", "aten._scaled_dot_product_efficient_attention_backward"}
NO_FLASH = torch.float32 if torch.__version__ < "2.2" else torch.float16  # FlashAttention 1 did run on Turing


def inputs_on(name, dtype=torch.float16):
    return random(2, 2, 16, 64, dtype=dtype, device=card(name))


def causal(query, key, value):
    return sdpa(query, key, value, is_causal=True)


def causal_reference(*qkv):
    return reference.attention(*(t.transpose(1, 2) for t in qkv), visible=reference.causal(16)).transpose(1, 2)


def only(backend):
    if hasattr(torch.nn, "attention"):
        return torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, f"{backend}_ATTENTION"))
    return torch.backends.cuda.sdp_kernel(backend == "FLASH", False, backend == "EFFICIENT")


def dispatcher():
    return torch._C._dispatch_dump("aten::scaled_dot_product_attention")


def cuda_is_not_started_early():
    with only("FLASH"):
        assert not torch.cuda.is_initialized()


def a_healthy_card_is_not_touched():
    inputs = inputs_on("3060")
    with reports():
        assert our_frames(lambda: causal(*inputs)) == []
        with only("FLASH"):
            assert our_frames(lambda: causal(*inputs)) == []
            assert_fails_as_without_the_guard(lambda: causal(*inputs_on("3060", torch.float32)))
    assert sdpa is torch._C._nn.scaled_dot_product_attention
    assert "AutogradCUDA" not in dispatcher()


def an_old_card_is_not_touched_until_a_backend_is_forced():
    with reports():
        assert our_frames(functools.partial(causal, *inputs_on("T4"))) == []
        assert_matches(causal, inputs_on("T4", torch.bfloat16), causal_reference)  # only its length is looked at


def a_forced_backend_leaves_later_calls_alone():
    call = functools.partial(causal, *inputs_on("T4"))
    for _ in range(3):
        with only("FLASH"):
            call()
        assert our_frames(call) == []
        assert "AutogradCUDA" not in dispatcher()


def multi_head_attention_runs_on_every_device():
    layer, x = torch.nn.MultiheadAttention(64, 2, batch_first=True).eval(), torch.randn(1, 16, 64)
    causal(*inputs_on("T4", torch.bfloat16))
    with torch.no_grad():
        want = layer(x, x, x)[0].double()
        for device in (card("T4"), "cpu"):
            y = x.to(device)
            assert_close(layer.to(device)(y, y, y, need_weights=False)[0], want)


def bfloat16_falls_back():
    inputs = inputs_on("T4", torch.bfloat16)
    with reports(NO_DTYPE, "fell-back"):
        assert_matches(causal, inputs, causal_reference)
        with torch.inference_mode():
            assert_close(causal(*(t.clone() for t in inputs)), causal_reference(*map(exact, inputs)))
        with torch.autocast("cuda", torch.float16):
            torch.set_autocast_gpu_dtype(torch.bfloat16)  # the constructor refuses it on this card
            assert causal(*(t.float() for t in inputs)).dtype == torch.bfloat16
    with reports(), Kernels() as kernels:
        assert_matches(causal, inputs_on("T4"), causal_reference)
    assert kernels.names == EFFICIENT
    with uninstalled(), pytest.raises(RuntimeError, match="cutlassF: no kernel found"):
        causal(*inputs)


def calls_from_torch_nn_and_torchscript():
    layer = torch.nn.TransformerEncoderLayer(32, 2, 32, dropout=0.0, batch_first=True).bfloat16()
    x = torch.randn(2, 16, 32).bfloat16()
    want = layer.double()(x.double())
    with only("FLASH"), reports(UNSUPPORTED, "fell-back"):
        assert_close(layer.to(card("T4"), torch.bfloat16)(x.to(card("T4"))), want)
        if hasattr(torch.jit, "script"):
            assert_matches(torch.jit.script(causal), inputs_on("T4", torch.bfloat16), causal_reference)


def the_inference_path_of_multi_head_attention():
    """The simulator runs that operator's CPU kernel. Like the CUDA one, this first asks torch for a backend."""
    operator = torch.ops.aten._native_multi_head_attention

    def on_the_card(*args):
        torch._fused_sdp_choice(*inputs_on("T4", torch.bfloat16))
        out, _ = operator(*(arg.cpu() if isinstance(arg, torch.Tensor) else arg for arg in args))
        return out.to(card("T4")), None

    layer, x = torch.nn.MultiheadAttention(32, 2, batch_first=True).eval(), torch.randn(2, 16, 32)
    want = layer(x, x, x)[0].double()
    x = x.to(card("T4"))
    run = functools.partial(layer.to(card("T4")), x, x, x, need_weights=False)
    with torch.library._scoped_library("aten", "IMPL") as library, torch.no_grad(), only("FLASH"):
        library.impl(operator.default, on_the_card, "CUDA")
        with reports(UNSUPPORTED, "fell-back"):
            assert_close(run()[0], want)
        with gpuguard.guard(mode="off"), pytest.raises(RuntimeError, match="No available kernel"):
            run()


def a_forced_backend_that_the_card_lacks():
    with only("FLASH"), warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        with configured(mode="repair"), reports(UNSUPPORTED, "repaired"), Kernels() as kernels:
            assert_matches(causal, inputs_on("T4", NO_FLASH), causal_reference)
        assert kernels.names == EFFICIENT
        with reports(UNSUPPORTED, "fell-back"):
            assert_matches(causal, inputs_on("T4", torch.bfloat16), causal_reference)
        assert not torch.backends.cuda.mem_efficient_sdp_enabled()
        assert not torch.backends.cuda.math_sdp_enabled()
    assert [str(warning.message) for warning in heard if "kernel" in str(warning.message)] == []
    with only("EFFICIENT"), reports():
        causal(*inputs_on("T4"))


def each_mode_and_switch():
    inputs = inputs_on("T4", torch.bfloat16)
    with only("FLASH"):
        for mode in ("strict", "repair"):
            with configured(mode=mode), refuses(UNSUPPORTED):
                causal(*inputs)
            with refuses(UNSUPPORTED), gpuguard.guard(mode=mode):
                causal(*inputs)
        with configured(mode="strict"), refuses(UNSUPPORTED):
            causal(*inputs_on("T4", NO_FLASH))
        for unguarded in (configured(mode="off"), configured(disable="sdpa"), gpuguard.guard(mode="off")):
            with unguarded, reports(), pytest.raises(RuntimeError, match="No available kernel"):
                causal(*inputs)
        with uninstalled():
            assert "AutogradCUDA" not in dispatcher()
        with reports(UNSUPPORTED, "fell-back"):
            causal(*inputs)


def mistakes_surface():
    x = inputs_on("T4", torch.bfloat16)[0]
    mistakes = [(x, x.float(), x), (x, x[..., :8], x), (x, x, x, x.new_zeros(3, 3)), (x, x, x, x.new_zeros(16).long())]
    for arguments in mistakes:
        for backends in (contextlib.nullcontext(), only("FLASH")):
            with backends:
                assert_fails_as_without_the_guard(functools.partial(sdpa, *arguments))


def it_compiles_whole_and_obeys_the_mode():
    model, inputs = compiled(causal), inputs_on("T4", torch.bfloat16)
    with only("FLASH"):
        with configured(mode="strict"), refuses(UNSUPPORTED):
            model(*inputs)
        with reports(UNSUPPORTED, "fell-back"):
            assert_matches(model, inputs, causal_reference)
        with reports(UNSUPPORTED, "repaired"):
            assert_matches(model, inputs_on("T4", NO_FLASH), causal_reference)


def bfloat16_compiles_whole():
    with reports(NO_DTYPE, "fell-back"):
        assert_matches(compiled(causal), inputs_on("T4", torch.bfloat16), causal_reference)


def a_backend_forced_inside_a_compiled_function():
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def model(*qkv):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return causal(*qkv)

    with reports(UNSUPPORTED, "fell-back"):
        assert_matches(compiled(model, dynamic=True), inputs_on("T4", torch.bfloat16), causal_reference)


def an_old_card_beside_the_current_one():
    assert card("3060") == f"cuda:{torch.cuda.current_device()}"
    with uninstalled(), pytest.raises(RuntimeError, match="FlashAttention only supports"):
        causal(*inputs_on("T4"))
    with reports(WRONG_ARCH, "repaired"):
        assert_matches(causal, inputs_on("T4"), causal_reference)
        assert_matches(causal, inputs_on("T4", torch.bfloat16), causal_reference)
    with only("FLASH"), reports(), Kernels() as kernels:
        causal(*inputs_on("3060"))
    assert kernels.names == {"aten._scaled_dot_product_flash_attention"}


def a_build_whose_kernels_would_return_garbage():
    why_efficient_unsupported.cache_clear()
    with mock.patch.object(torch._C, "_cuda_getArchFlags", return_value="sm_75 compute_75"):
        with uninstalled():
            pass
        with reports(WRONG_ARCH, "fell-back"), Kernels() as kernels:
            assert_matches(causal, inputs_on("3060", torch.float32), causal_reference)
        assert kernels.names == set()
    why_efficient_unsupported.cache_clear()
    with uninstalled():
        pass


@contextlib.contextmanager
def cudnn_without_a_plan(*directions, message="[cudnn_frontend] Error: No execution plans support the graph."):
    """cuDNN cannot run on the simulator, so its error is raised here. Yields the list of its attempts."""
    attempts = []

    def fail(*_, **__):
        attempts.append(1)
        raise RuntimeError(f"cuDNN Frontend error: {message}")

    with uninstalled(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library = torch.library.Library("aten", "IMPL")
        for direction in directions:
            library.impl(f"_scaled_dot_product_cudnn_attention{direction}", fail, "CUDA")
    try:
        with only("CUDNN"):
            yield attempts
    finally:
        library._destroy()


def cudnn_is_watched_only_until_it_has_worked():
    inputs = inputs_on("3060")
    with cudnn_without_a_plan(), reports():
        assert_matches(causal, inputs, causal_reference)
        assert our_frames(lambda: causal(*inputs)) == []


def cudnn_fails_in_either_direction_and_is_asked_once():
    for directions in ([""], ["_backward"], ["", "_backward"]):
        with cudnn_without_a_plan(*directions) as attempts, reports(UNSUPPORTED, "fell-back"):
            for _ in range(2):
                assert_matches(causal, inputs_on("3060"), causal_reference)
            assert len(attempts) == len(directions)
    with cudnn_without_a_plan("", "_backward"):
        with reports(UNSUPPORTED, "fell-back"):
            assert_matches(compiled(causal), inputs_on("3060"), causal_reference)
            query, key, value = inputs_on("3060")
            assert_close(causal(query, key, value), causal_reference(*map(exact, (query, key, value))))
            grouped = functools.partial(sdpa, enable_gqa=True)
            assert_matches(grouped, [query, key[:, :1], value[:, :1]], grouped_reference)
        with configured(mode="strict"), refuses(UNSUPPORTED):
            causal(*inputs_on("3060"))
    with cudnn_without_a_plan("", message="out of memory"):
        assert_fails_as_without_the_guard(lambda: causal(*inputs_on("3060")))


def grouped_reference(query, key, value):
    return reference.attention(*(t.expand_as(query).transpose(1, 2) for t in (query, key, value))).transpose(1, 2)


def cudnn_dropout_is_replayed_or_refused():
    query, key, value = (tensor.requires_grad_() for tensor in inputs_on("3060"))
    with cudnn_without_a_plan(""):
        out = checkpoint(functools.partial(sdpa, dropout_p=0.5), query, key, value, use_reentrant=False)
        # The output is linear in the values, so this holds only if both passes dropped the same weights.
        (gradient,) = torch.autograd.grad(out, value, out.detach())
        assert (gradient.float() * value).sum().item() == pytest.approx(out.float().square().sum().item(), rel=5e-3)
    with cudnn_without_a_plan("_backward"), reports(UNSUPPORTED, "raised"), pytest.raises(RuntimeError, match="plans"):
        sdpa(query, key, value, dropout_p=0.5).sum().backward()
