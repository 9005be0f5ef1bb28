"""The real flash-attn and SageAttention 1, on a T4 and an RTX 3060 without a C compiler."""

import copy
import inspect
import os
import pickle
import sys
from unittest import mock

import flash_attn
import flash_attn_2_cuda as kernels
import pytest
import torch
from flash_attn import flash_attn_func
from sageattention import sageattn, sageattn_varlen
from torch.utils.checkpoint import checkpoint

import gpuguard
from gpuguard._attention import eager, fused
from gpuguard._compat.architectures import parse_targets
from gpuguard._core import containment
from gpuguard._packages.flash_attn import library
from tests.attention import flash_reference as flash
from tests.attention.reference import assert_close, assert_matches, attention, exact, random
from tests.jobs import attention_support as support
from tests.jobs.attention_support import UNSUPPORTED, WRONG_ARCH, card, compiled, configured, refuses, reports
from tests.jobs.scenarios import actions


def inputs(gpu, size=64, dtype=torch.float16):
    return random(2, 12, 2, size, dtype=dtype, device=card(gpu))


def causal(q, k, v, **options):
    return flash_attn_func(q, k, v, causal=True, **options)


def wanted(q, k, v, **options):
    return flash.batch(q, k, v, causal=True, **options)


def a_healthy_call_is_left_alone():
    q, k, v = inputs("3060")
    with reports():
        assert_close(causal(q, k, v), wanted(*map(exact, (q, k, v))))
        assert support.our_frames(lambda: causal(q, k, v)) == ["guarded"]
        kernels.calls.clear()
        compiled(causal)(q, k, v)
    assert kernels.calls == [q.device]
    assert "softcap" in inspect.signature(flash_attn_func).parameters
    assert pickle.loads(pickle.dumps(flash_attn_func)) is copy.deepcopy(flash_attn_func) is flash_attn.flash_attn_func


def names_imported_before_the_guard_are_guarded():
    with support.uninstalled():
        globals()["flash_attn_func"] = bare = flash_attn.flash_attn_interface.flash_attn_func
    assert flash_attn_func.__wrapped__ is bare


def an_old_card_fails_once():
    kernels.calls.clear()
    with reports(WRONG_ARCH, "fell-back"):
        assert_matches(causal, inputs("T4"), wanted)
        assert_matches(causal, inputs("T4"), wanted)
        assert_matches(lambda *qkv: checkpoint(causal, *qkv, use_reentrant=False), inputs("T4"), wanted)
    assert len(kernels.calls) == 1
    with reports(WRONG_ARCH, "fell-back"):
        assert_matches(compiled(causal), inputs("T4"), wanted)
        q, k, v = inputs("T4")
        out, lse, _ = causal(q, k[:, :, :1], v[:, :, :1], window_size=(3, 0), return_attn_probs=True)
        want = flash.sequences(*map(exact, (q, k[:, :, :1], v[:, :, :1])), causal=True, window_size=(3, 0))
        assert_close(out.flatten(0, 1), want[0])
        assert_close(lse.transpose(0, 1).flatten(1), want[1], torch.float16)
        cache = torch.zeros_like(torch.stack([k, v]))
        assert_close(
            flash_attn.flash_attn_with_kvcache(q, *cache, k, v, cache_seqlens=0), attention(*map(exact, (q, k, v)))
        )
        assert torch.equal(cache[1], v)


def only_the_call_that_does_not_fit_falls_back():
    with reports(UNSUPPORTED, "fell-back"):
        assert_matches(causal, inputs("3060", dtype=torch.float32), wanted)
        assert_matches(causal, inputs("3060", size=320), wanted)
        q, k, v = inputs("3060")
        causal(q, k, v)
        kernels.calls.clear()
        for _ in range(2):
            assert_close(causal(q, k, v, softcap=2.0), wanted(*map(exact, (q, k, v)), softcap=2.0))
            causal(q, k, v)
    assert len(kernels.calls) == 3


def a_build_without_the_card_is_not_called():
    kernels.calls.clear()
    with mock.patch.object(library.Flash2, "_targets", property(lambda _: parse_targets("9.0"))):
        with reports(WRONG_ARCH, "fell-back"):
            assert_matches(causal, inputs("3060"), wanted)
        with refuses(WRONG_ARCH), gpuguard.guard(mode="strict"):
            causal(*inputs("3060"))
    assert not kernels.calls


def modes_and_settings():
    for mode in ("strict", "repair"):
        with refuses(WRONG_ARCH), configured(mode=mode):
            causal(*inputs("T4"))
    with refuses(WRONG_ARCH):
        compiled(gpuguard.guard(mode="strict")(causal))(*inputs("T4"))
    for setting in ({"mode": "off"}, {"disable": "flash_attn"}):
        with reports(), configured(**setting), pytest.raises(RuntimeError, match="only supports Ampere"):
            causal(*inputs("T4"))
    causal(*inputs("3060"))
    with reports("forced-fallback", "fell-back"), configured(force="flash_attn", mode="strict"):
        assert_matches(causal, inputs("3060"), wanted)


def user_errors_raise_as_on_a_healthy_card():
    bad_calls = [
        lambda q, k, v: causal(q, k.bfloat16(), v),
        lambda q, k, v: causal(q.repeat(1, 1, 2, 1)[:, :, :3], k, v),
        lambda q, k, v: causal(q, k[..., :32], v),
        lambda q, k, v: causal(q, k, v[:, :5]),
        lambda q, k, v: causal(q.int(), k.int(), v.int()),
        lambda q, k, v: causal(q, k, v, casual=True),
        lambda q, k, v: causal(None, k, v),
    ]
    for bad_call in bad_calls:
        with support.uninstalled():
            kind, message, _ = support.error_of(lambda bad_call=bad_call: bad_call(*inputs("3060")))
        for gpu, mode in (("3060", "fallback"), ("T4", "fallback"), ("T4", "strict")):
            with reports(), configured(mode=mode):
                got = support.error_of(lambda bad_call=bad_call, gpu=gpu: bad_call(*inputs(gpu)))
            assert (got[0], got[1].replace("_og", "")) == (kind, message.replace("_og", "")), (gpu, mode, got)


def a_bug_of_ours_leaves_the_call_to_the_library():
    q, k, v = inputs("3060")
    steps = ((library.Flash2, "precheck", ""), (library, "validate", "flash_attn"), (fused, "attend", "flash_attn"))
    for owner, step, force in steps:
        with mock.patch.dict(os.environ, {containment.RAISE_OWN_BUGS: ""}), configured(force=force):
            with reports("guard-error", "warned"), mock.patch.object(owner, step, side_effect=KeyError("injected")):
                assert_close(causal(q, k, v), wanted(*map(exact, (q, k, v))))
            if step == "attend":
                with mock.patch.object(owner, step, side_effect=KeyError), pytest.raises(RuntimeError, match="Ampere"):
                    causal(*inputs("T4"))
                too_large = mock.patch.object(eager, "_map", side_effect=lambda *_: torch.empty(1 << 58))
                with reports(), too_large, pytest.raises(RuntimeError, match="allocate memory"):
                    causal(q, k, v)


def flash_3_is_imported_without_its_kernels():
    with refuses("extension-abi-mismatch", ImportError), configured(mode="strict"):
        import hopper.flash_attn_interface
    with reports("extension-abi-mismatch", "fell-back"):
        import hopper.flash_attn_interface

        assert_matches(lambda *qkv: hopper.flash_attn_interface.flash_attn_func(*qkv, None, True), inputs("T4"), wanted)
    assert "flash_attn_3._C" not in sys.modules


def sage_falls_back_as_a_whole_and_leaves_k_alone():
    def attend(q, k, v, **options):
        return sageattn(q, k, v, tensor_layout="NHD", **options)

    q, (k, v) = random(1, 130, 2, 64, dtype=torch.float16, device=card("3060"))[0], inputs("3060")[:2]
    k, v, before = k[:1] + 1, v[:1], k[:1] + 1
    with reports("no-compiler", "fell-back"):
        assert_close(attend(q, k, v), attention(*map(exact, (q, k, v))))
        assert_close(compiled(attend)(q, k, v), attention(*map(exact, (q, k, v))))
        assert_close(attend(k, k, k, is_causal=True), wanted(*map(exact, (k, k, k))))
        starts = flash.starts([12], k.device)
        assert_close(sageattn_varlen(k[0], k[0], v[0], starts, starts, 12, 12), attention(*map(exact, (k, k, v)))[0])
    assert {event["site"] for event in gpuguard.report()["events"]} == {"sageattention"}
    with refuses("no-compiler"), gpuguard.guard(mode="repair"):
        attend(q, k, v)
    assert torch.equal(k, before)
    with reports(UNSUPPORTED, "fell-back"):
        assert_matches(attend, random(1, 9, 2, 64), attention)
        assert_matches(attend, inputs("3060", size=40), attention)
    with reports(), pytest.raises(AssertionError, match="same dtype"):
        attend(q, k.float(), v)
    with configured(force="triton"):
        attend(q, k, v)
    assert actions() == {("forced-fallback", "fell-back")}
