"""scaled_dot_product_attention on a machine where some calls would fail. The others go on to torch's own code."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gpuguard._attention import backends
from gpuguard._attention.backends import Backend, gpu_arch, lacks_dtype, why_efficient_unsupported
from gpuguard._attention.faults import describe, name_device
from gpuguard._attention.traceable import is_traced
from gpuguard._borrowing.state import borrowing
from gpuguard._compat.attention import FIRST_FLASH
from gpuguard._core import notices, policy, tracing
from gpuguard._core.containment import contained
from gpuguard._core.dispatcher import Kernels, kernel_after_backend_select
from gpuguard._core.ladder import Detour, Fault, forced_fault
from gpuguard._core.notices import Notice
from gpuguard._core.patches import Patches
from gpuguard._core.record import Diagnosis
from gpuguard._core.state import ForkSafeLock
from gpuguard._diagnosis import messages
from gpuguard._recovery import recover

from . import fallback
from .flash_support import lacks_flash

BY_OWN_GPU = "repaired by letting torch pick again, for the card that holds the tensors"
BY_OTHER_BACKEND = "repaired by allowing the memory-efficient backend, so a fused kernel still runs"

_switch_lock = ForkSafeLock()


def register(device_key: str, patches: Patches) -> Kernels:
    kernels = Kernels()
    # Above autograd, so that whatever stands in is differentiated. Inference mode skips that key.
    for key in (f"Autograd{device_key}", device_key):
        kernels.register("aten::scaled_dot_product_attention", key, functools.partial(_attention, patches))
    if device_key == "CUDA":
        kernels.register("aten::_native_multi_head_attention", "BackendSelect", _multi_head_attention)
    return kernels


def _torchs_own(call: fallback.SdpaCall) -> Tensor:
    operator = torch.ops.aten.scaled_dot_product_attention.default
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    out: Tensor = operator._op_dk(composite, *call[:6], scale=call.scale, **_grouping(call))
    return out


def _grouping(call: fallback.SdpaCall) -> dict[str, Any]:
    return {"enable_gqa": True} if call.enable_gqa else {}  # older releases have no such argument


def _choose(call: fallback.SdpaCall) -> Backend:
    return backends.choose(*call[:6], **_grouping(call))


def _attention(patches: Patches, *args: Any, **kwargs: Any) -> Tensor:
    call, notice = fallback.SdpaCall(*args, **kwargs), None
    if borrowing.fault and call.query.is_cuda:
        return _on_borrowed_kernels(call, patches)
    with contained("sdpa", "choosing a backend"), policy.entered(tracing.traced_scope()):
        notice = _check(call)
    if notice is None:
        return _torchs_own(call)
    if is_traced(call.query):
        bypass_autograd_cache(patches)
        call = call._replace(query=notices.emit_at_runtime(notices.register(notice), call.query))
    else:
        notice.give()
    if notice.action != "repair":
        return fallback.attention(call)
    with backends.on_querys_gpu(call.query):
        if notice.detail == BY_OWN_GPU:
            return _torchs_own(call)
        with _switched_on("mem_efficient"):
            return _torchs_own(call)


def _on_borrowed_kernels(call: fallback.SdpaCall, patches: Patches) -> Tensor:
    """The device guard has said why. A call that a healthy card would reject is left to torch."""
    query = call.query
    may_choose = torch._C._get_math_sdp_enabled()
    if not call.is_valid() or not (may_choose or _lacks_backends(query.device) or _has_a_backend(call)):
        return _torchs_own(call)
    if is_traced(query):
        bypass_autograd_cache(patches)
    if may_choose and fallback.HAS_CPU_FLASH and _choose(call) is Backend.FLASH:
        return fallback.by_cpu_flash(call)
    return fallback.attention(call)


def _has_a_backend(call: fallback.SdpaCall) -> bool:
    """A torch that does not know the card rejects every call, so there the backends' main limits decide."""
    plain = call.query.new_empty((1, 1, 8, 64), dtype=torch.float16)
    is_taken = _choose(call) is not Backend.NONE
    if is_taken or _choose(fallback.SdpaCall(plain, plain, plain)) is not Backend.NONE:
        return is_taken
    is_half, switches = call.query.dtype in (torch.float16, torch.bfloat16), torch.backends.cuda
    by_flash = switches.flash_sdp_enabled() and is_half and call.attn_mask is None
    by_cudnn = is_half and getattr(switches, "cudnn_sdp_enabled", bool)()
    return bool(by_flash or by_cudnn or (switches.mem_efficient_sdp_enabled() and call.query.dtype != torch.float64))


def _check(call: fallback.SdpaCall) -> Notice | None:
    """None: leave the call alone, because it will work or because it is the caller's own bug."""
    if not policy.is_guarded("sdpa"):
        return None
    if policy.is_forced("sdpa"):
        notice: Notice | None = _forced_notice(call.query.device)
    else:
        with backends.on_querys_gpu(call.query):
            notice = _check_backend(call)
        if notice is None and _is_picked_for_another_gpu(call):
            notice = Notice(_wrong_gpu_fault(call.query.device), "repair", BY_OWN_GPU)
    return notice if notice and call.is_valid() else None


@functools.cache
def _forced_notice(device: torch.device) -> Notice:
    return Notice(forced_fault("sdpa", _where(device)))


def _check_backend(call: fallback.SdpaCall) -> Notice | None:
    device, dtype = call.query.device, call.query.dtype
    backend = _choose(call)
    if backends.works(backend, call.query) or not (backend is Backend.EFFICIENT or _lacks_backends(device)):
        return None
    fault = _fault(device, dtype, backend is Backend.EFFICIENT)
    if (
        device.type == "cuda"
        and not why_efficient_unsupported(device, dtype)
        and not torch._C._get_mem_efficient_sdp_enabled()
    ):
        with _switched_on("mem_efficient"):
            if _choose(call) is Backend.EFFICIENT:
                return Notice(fault, "repair", BY_OTHER_BACKEND)
    return Notice(fault)


def _is_picked_for_another_gpu(call: fallback.SdpaCall) -> bool:
    """Whether the current card is a newer one, for whose sake torch would pick a kernel that the tensors' lacks."""
    query = call.query
    if not query.is_cuda or not gpu_arch(query.device) < FIRST_FLASH <= gpu_arch(torch.cuda.current_device()):
        return False
    # torch cannot be asked: unlike the call itself, the question makes the tensors' card current.
    may_flash = torch._C._get_flash_sdp_enabled() and call.attn_mask is None
    if query.dtype == torch.bfloat16:
        return query.dim() == 4 and (may_flash or torch._C._get_mem_efficient_sdp_enabled())
    return query.dim() == 4 and query.dtype == torch.float16 and may_flash


@functools.cache
def _wrong_gpu_fault(device: torch.device) -> Fault:
    summary = "torch picks an attention kernel for the current card, but these tensors are on an older one."
    fix = "Call `torch.cuda.set_device`, or use `with torch.cuda.device(...)`, to make the tensors' card current."
    return Fault(describe("attention-kernel-wrong-arch", summary, fix), "sdpa", _where(device))


def _lacks_backends(device: torch.device) -> bool:
    """On a card that has them all, a backend that rejects its inputs is the program's own business."""
    return device.type == "cuda" and lacks_flash(torch, gpu_arch(device))


def _where(device: torch.device) -> str:
    return f"scaled_dot_product_attention, {name_device(device)}"


@functools.cache
def _fault(device: torch.device, dtype: torch.dtype, was_chosen: bool) -> Fault:
    if not was_chosen:
        summary = "The program has turned off attention's math backend, and none of those left runs here."
        fix = "Remove `sdpa_kernel(...)`, `sdp_kernel(...)` or `enable_math_sdp(False)`, or allow more backends in it."
        diagnosis = describe("attention-inputs-unsupported", summary, fix, dtype=str(dtype))
    else:
        code = "dtype-unsupported-on-gpu" if lacks_dtype(device, dtype) else "attention-kernel-wrong-arch"
        summary = f"torch chooses its memory-efficient attention, which {why_efficient_unsupported(device, dtype)}."
        fix = "Install a torch that was built for this card; `gpuguard doctor` prints the command."
        diagnosis = describe(code, summary, None if lacks_dtype(device, dtype) else fix)
    return Fault(diagnosis, "sdpa", _where(device))


@contextlib.contextmanager
def _switched_on(backend: str) -> Iterator[None]:
    """The switches belong to the process. Without the lock, one thread would restore another's passing value."""
    with _switch_lock:
        was_on = getattr(torch._C, f"_get_{backend}_sdp_enabled")()
        switch = getattr(torch._C, f"_set_sdp_use_{backend}")
        switch(True)
        try:
            yield
        finally:
            switch(was_on)


def bypass_autograd_cache(patches: Patches) -> None:
    """That cache is keyed above the dispatcher, so it would hand this stand-in to a process that has no need of it."""
    config: Any = sys.modules.get("torch._functorch.config")
    if getattr(config, "enable_autograd_cache", False):
        config.enable_autograd_cache = False
        patches.on_undo(lambda: setattr(config, "enable_autograd_cache", True))


def _multi_head_attention(query: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The inference path of nn.MultiheadAttention asks for a backend by itself, before it calls SDPA."""
    operator = torch.ops.aten._native_multi_head_attention.default
    run = functools.partial(kernel_after_backend_select(operator, [query]), query, *args, **kwargs)

    def with_math() -> Any:
        with _switched_on("math"):
            return run()

    def diagnose(error: Exception) -> Diagnosis | None:
        is_ours = messages.NO_SDPA_KERNEL.is_in(error) and _lacks_backends(query.device)
        return _fault(query.device, query.dtype, False).diagnosis if is_ours else None

    try:
        return run()
    except RuntimeError as error:
        step = Detour("fallback", "fell back to torch's math backend", with_math)
        return recover(error, "sdpa", _where(query.device), step, diagnose=diagnose)
