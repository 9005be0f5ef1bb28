"""The guard on xformers' attention.

It wraps the four private functions behind the public ones, so names that were imported earlier are guarded too.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from gpuguard._attention.traceable import is_compiling
from gpuguard._core import notices, policy
from gpuguard._core.containment import contained, log_own_bug
from gpuguard._core.dynamo import skip_frame, untraced
from gpuguard._core.patches import Patches
from gpuguard._core.policy import settings
from gpuguard._core.state import BoundedCache
from gpuguard._diagnosis import messages

from . import biases, fallback, faults, operators
from .operators import Arguments, Diversion, Layer

LAYERS: dict[Layer, tuple[str, tuple[str, ...]]] = {
    "autograd": ("_memory_efficient_attention", ("inp", "op")),
    "forward": ("_memory_efficient_attention_forward", ("inp", "op")),
    "lse": ("_memory_efficient_attention_forward_requires_grad", ("inp", "op")),
    "backward": ("_memory_efficient_attention_backward", ("ctx", "inp", "grad", "op")),
}
MAX_PLANS = 4096  # each length of a growing cache has its own

_UNPLANNED: Any = object()
_plans: BoundedCache[object, Diversion | None] = BoundedCache(MAX_PLANS)


def patch(fmha: ModuleType, patches: Patches) -> None:
    if not hasattr(fmha, "_fMHA") or fmha._fMHA.__module__ != fmha.__name__:
        return  # from 0.0.36 this is a facade over mslk, which is patched itself
    _skip_inner_guards(fmha, patches)
    for layer, (name, _) in LAYERS.items():
        patches.wrap(fmha, name, functools.partial(_guard, fmha, layer))


def _skip_inner_guards(fmha: ModuleType, patches: Patches) -> None:
    """The autograd layer calls two others, and has planned for them. Its code gets their unguarded originals."""
    aliases = {LAYERS[layer][0]: f"_unguarded{LAYERS[layer][0]}" for layer in ("forward", "lse")}
    for name, alias in aliases.items():
        setattr(fmha, alias, getattr(fmha, name))  # it stays, for a call that is under way when the rest is undone
    for caller in map(inspect.unwrap, (fmha._memory_efficient_attention, fmha._fMHA.forward)):
        code = caller.__code__
        if caller.__globals__ is vars(fmha):
            caller.__code__ = code.replace(co_names=tuple(aliases.get(name, name) for name in code.co_names))
            patches.on_undo(functools.partial(setattr, caller, "__code__", code))


def _guard(fmha: ModuleType, layer: Layer, original: Callable[..., Any]) -> Callable[..., Any]:
    parameters = LAYERS[layer][1]
    inputs_at, op_at = parameters.index("inp"), parameters.index("op")
    known = frozenset({*parameters, "_skip_op_checks"})
    switches, is_deterministic = vars(fmha.dispatch), torch._C._get_deterministic_algorithms

    @skip_frame
    def guarded(*args: Any, **kwargs: Any) -> Any:
        is_known = len(args) <= len(parameters)
        for name in kwargs:  # a comprehension would be another frame, and Dynamo traces few methods of a set
            is_known = is_known and name in known
        if not is_known:
            return original(*args, **kwargs)  # an argument of a later release, which no other way would honour
        if is_compiling():
            call = _by_name(layer, args, kwargs)
            # Dynamo forbids reading strides in a backward pass, whose operator was chosen with the forward one.
            is_left_alone = "_skip_op_checks" in call or not faults.gpuguard_is_guarded()
            plan = None if is_left_alone else operators.plan(fmha, layer, call, faults.gpuguard_is_forced())
            return original(*args, **kwargs) if plan is None else _follow(plan, fmha, layer, original, call)

        # The signature is all that xformers' choice of operator depends on. It is spelled out here so that a healthy
        # call enters no other frame of ours.
        is_forced = bool(settings.forced or settings.scopes_force) and policy.is_forced("xformers")
        signature: object = None
        inputs: Any = args[inputs_at] if len(args) > inputs_at else kwargs.get("inp")
        try:
            q, k, v, bias = inputs.query, inputs.key, inputs.value, inputs.attn_bias
            learns, bias_learns = q.requires_grad or k.requires_grad or v.requires_grad, False
            details: object = None
            if bias is not None:
                if queries := getattr(bias, "q_seqinfo", None):
                    starts, is_even = queries.seqstart_py, queries.min_seqlen == queries.max_seqlen
                    details = (len(starts) > 2, is_even, starts == bias.k_seqinfo.seqstart_py)
                elif isinstance(dense := getattr(bias, "_bias", bias), Tensor):
                    details, bias_learns = (dense.shape, dense.stride(), dense.dtype, dense.device), dense.requires_grad
            given = inputs.__dict__
            signature = (
                layer, args[op_at] if len(args) > op_at else kwargs.get("op"), is_forced,
                q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(), q.dtype, k.dtype, q.device, type(q),
                learns, type(bias), bias_learns, details, inputs.p != 0, type(inputs.scale),
                given.get("output_dtype"), given.get("is_partial"), given.get("deterministic"),
                is_deterministic(), switches.get("_USE_FLASH_ATTENTION_3"),
                layer == "backward" and (args[0] if args else kwargs["ctx"]).lse.shape,
            )  # fmt: skip
        except Exception as error:
            if operators.has_dense_tensors(inputs):  # or else xformers will say what is wrong
                log_own_bug(error, "xformers", "reading a call")
        if signature is None:
            return original(*args, **kwargs)
        try:
            plan = _plans.get(signature, _UNPLANNED)
        except TypeError:  # symbolic shapes, or a list for `op`
            signature, plan = None, _UNPLANNED
        if plan is _UNPLANNED:
            plan = _make_plan(fmha, layer, _by_name(layer, args, kwargs), is_forced, signature)
        try:
            if plan is None or not policy.is_guarded("xformers"):
                return original(*args, **kwargs)
            return _follow_untraced(plan, fmha, layer, original, _by_name(layer, args, kwargs))
        except RuntimeError as error:
            inputs.query, inputs.key, inputs.value, inputs.attn_bias = q, k, v, bias  # xformers reshapes them in place
            if not _learn(error, fmha, layer, _by_name(layer, args, kwargs), plan):
                raise
        return guarded(*args, **kwargs)

    # Not functools.wraps: Dynamo would look for the wrapper's globals in the module that it then claims.
    guarded.__wrapped__ = original  # type: ignore[attr-defined]
    return guarded


@skip_frame
def _by_name(layer: Layer, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    call = dict(zip(LAYERS[layer][1], args))  # noqa: B905 (older Dynamo cannot trace `strict`)
    call.update(kwargs)
    return call


@untraced
def _make_plan(fmha: ModuleType, layer: Layer, call: Arguments, is_forced: bool, signature: object) -> Diversion | None:
    with contained("xformers", "choosing an operator"):
        if not operators.is_well_formed(fmha, layer, call):
            return None  # xformers will say what is wrong
        plan = operators.plan(fmha, layer, call, is_forced)
        return plan if signature is None else _plans.remember(signature, plan)
    return None


@untraced
def _learn(error: RuntimeError, fmha: ModuleType, layer: Layer, call: Arguments, plan: Diversion | None) -> bool:
    """Whether the operator has just shown that it cannot run on this card, in a way that no pre-check caught."""
    with contained("xformers", "reading an error"):
        if policy.is_guarded("xformers") and operators.blame(error, fmha, layer, call, plan):
            _plans.clear()
            if layer == "backward":  # xformers has reshaped this too
                call["ctx"].out = call["ctx"].out.reshape(call["grad"].shape)
            return True
    return False


def _follow(plan: Diversion, fmha: ModuleType, layer: Layer, original: Callable[..., Any], call: Arguments) -> Any:
    inputs = call["inp"]
    if plan.why_no_fallback and plan.mismatch.unsupported is None:
        return _explain_refusal(plan, original, call)
    if is_compiling():
        name = faults.gpuguard_register_notice(plan.remedy, plan.why_no_fallback, *plan.mismatch)
        inputs.query = notices.emit_at_runtime(name, inputs.query)
    else:
        operators.normalised(fmha, layer, inputs)  # it validates: the plan may be from an earlier, valid call
        faults.notice_for(plan.remedy, plan.why_no_fallback, *plan.mismatch).give()
    if plan.op is None and not plan.why_no_fallback:
        return _fall_back(fmha, layer, call)
    return original(**{**call, "op": plan.op or call.get("op")})


_follow_untraced = untraced(_follow)


def _explain_refusal(plan: Diversion, original: Callable[..., Any], call: Arguments) -> Any:
    """xformers has no operator for the call, and raises."""
    try:
        return original(**call)
    except (NotImplementedError, ValueError) as error:
        if messages.OPERATOR_REJECTS_INPUTS.is_in(error):
            notice = faults.notice_for(plan.remedy, plan.why_no_fallback, *plan.mismatch)
            notice.fault.give_up(error, notice.detail)
        raise


def _fall_back(fmha: ModuleType, layer: Layer, call: Arguments) -> Any:
    inputs, op = call["inp"], call.get("op")
    if layer == "autograd":
        return fallback.attention(inputs)
    if layer == "forward":
        with torch.no_grad():
            return fallback.attention(inputs)
    if layer == "backward":
        return fmha.common.Gradients(*fallback.gradients(inputs, call["grad"], call["ctx"].out, call["ctx"].lse))
    # The log-sum-exp is laid out as the operator that was asked for would do it, or else as FlashAttention does.
    is_partial = getattr(inputs, "is_partial", False)
    is_flat = getattr(op or fmha.common.AttentionFwOpBase, "VARLEN_LSE_PACKED", False)
    is_by_block = biases.is_packed(inputs.attn_bias) and not (is_flat or is_partial)
    multiple = 32 if op is fmha.cutlass.FwOp and not is_partial else 1
    out, lse = fallback.attention_with_lse(inputs, "by-block" if is_by_block else "flat", multiple)
    return out, fmha.common.Context(lse=lse, out=out)
