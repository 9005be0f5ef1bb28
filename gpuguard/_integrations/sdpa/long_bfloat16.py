"""Below sm_80 only the math backend takes bfloat16, and it holds all the scores in float32, several times over."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from gpuguard._attention.backends import gpu_arch
from gpuguard._attention.faults import describe, name_device
from gpuguard._attention.traceable import is_traced
from gpuguard._compat.attention import FIRST_FLASH
from gpuguard._core import notices, policy, tracing
from gpuguard._core.ladder import Fault
from gpuguard._core.patches import Patches

from . import fallback, kernel

_MOST_SCORES = 1 << 28  # one GiB; shorter calls stay torch's own


def attend(patches: Patches, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """The math backend also returns the weights, which scaled_dot_product_attention drops. Here they are empty."""
    call = fallback.SdpaCall(*args[:6], **kwargs)
    with policy.entered(tracing.traced_scope()):
        is_ours = len(args) <= 6 and _is_too_long(call) and policy.is_guarded("sdpa") and policy.allows("fallback")
        name = is_ours and is_traced(call.query) and notices.register(_notice(call.query.device))
    if not is_ours:
        operator = torch.ops.aten._scaled_dot_product_attention_math.default
        own: tuple[Tensor, Tensor] = operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        return own
    if name:
        kernel.bypass_autograd_cache(patches)
        call = call._replace(query=notices.emit_at_runtime(name, call.query))
    else:
        _notice(call.query.device).give()
    return fallback.attention(call).contiguous(), call.query.new_empty(0)


def _is_too_long(call: fallback.SdpaCall) -> bool:
    """A program that has turned the memory-efficient backend off wants the math one."""
    query, mask = call.query, call.attn_mask
    if query.dtype != torch.bfloat16 or query.is_nested or gpu_arch(query.device) >= FIRST_FLASH:
        return False
    is_plain = not torch._C._are_functorch_transforms_active() and not (call.is_causal and mask is not None)
    if not (is_plain and torch._C._get_mem_efficient_sdp_enabled() and min(query.dim(), call.key.dim()) >= 2):
        return False
    return bool(math.prod(query.shape[:-1]) * call.key.shape[-2] > _MOST_SCORES) and call.is_valid()


@functools.cache
def _notice(device: torch.device) -> notices.Notice:
    summary = "torch has no fused bfloat16 attention below sm_80, and its other kind takes quadratic memory."
    diagnosis = describe("dtype-unsupported-on-gpu", summary, "Use float16, for which this card has a fused kernel.")
    fault = Fault(diagnosis, "sdpa", f"scaled_dot_product_attention, {name_device(device)}")
    return notices.Notice(fault, detail="fell back to attention in pieces, whose memory is linear in the length")
