"""cuDNN's attention, which can find no plan for inputs that torch thought fit. No pre-check can predict that.

Each direction is watched until it has worked once, and then costs nothing. A failure keeps it watched. The stand-in
returns what the operator would, so it also serves compiled graphs, and either direction can fail alone.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from gpuguard._core import policy
from gpuguard._core.containment import contained
from gpuguard._core.dispatcher import Kernels, kernel_after_backend_select
from gpuguard._core.ladder import CannotApply, Detour, Fault
from gpuguard._core.patches import Patches
from gpuguard._core.record import Diagnosis
from gpuguard._core.state import BoundedCache
from gpuguard._recovery import recover

FORWARD = "_scaled_dot_product_cudnn_attention"
BACKWARD = "_scaled_dot_product_cudnn_attention_backward"
KEY = "BackendSelect"


def patch(patches: Patches) -> None:
    if hasattr(torch.ops.aten, BACKWARD):
        kernels = Kernels()
        patches.on_undo(kernels.remove)
        _Watch(kernels).start()


class _Watch:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._fault: Fault | None = None  # the latest
        self._failures: BoundedCache[object, Fault] = BoundedCache(4096)

    def start(self) -> None:
        for name in (FORWARD, BACKWARD):
            self._kernels.register(f"aten::{name}", KEY, functools.partial(self._run, name))

    def _run(self, name: str, *args: Any, **kwargs: Any) -> Any:
        operator = getattr(torch.ops.aten, name).default
        original = functools.partial(kernel_after_backend_select(operator, args[:1]), *args, **kwargs)
        call = known = None
        with contained("sdpa", "reading a call of cuDNN's attention"):
            if args[0].is_cuda and not args[0].is_nested and policy.is_guarded("sdpa"):
                call = _CudnnCall(name, operator, args, kwargs)
                known = self._failures.get(call.signature) or (self._fault if self._fault and call.replays() else None)
        if call is None:
            return original()
        if known:
            return known.work_around(call.fallback())
        try:
            results = original()
        except RuntimeError as error:
            from gpuguard._attention.faults import name_device

            where = f"scaled_dot_product_attention, {name_device(args[0].device)}"
            memory = None if call.has_cudnns_dropout() else (self._failures, call.signature)
            try:
                return recover(error, "sdpa", where, call.fallback(), diagnose=_diagnose, memory=memory)
            finally:
                self._keep_watching(self._failures.get(call.signature))
        if not self._fault:
            with contained("sdpa", "leaving cuDNN's attention"):
                self._kernels.retire(f"aten::{name}", KEY)
        return results

    def _keep_watching(self, fault: Fault | None) -> None:
        if fault and not self._fault:
            self.start()  # the other direction may have been retired
        self._fault = fault or self._fault


class _CudnnCall:
    def __init__(self, name: str, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._is_backward = name == BACKWARD
        defaults = {parameter.name: parameter.default_value for parameter in operator._schema.arguments}
        self._given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        self.signature = (name, *map(_outline, self._given.values()))

    def replays(self) -> bool:
        """Whether this is the backward pass of a forward one whose dropout the fallback drew."""
        from . import cudnn_fallback

        return self._is_backward and cudnn_fallback.drew_dropout(self._given)

    def has_cudnns_dropout(self) -> bool:
        return self._is_backward and bool(self._given["dropout_p"]) and not self.replays()

    def fallback(self) -> Detour:
        from gpuguard._core.notices import FELL_BACK

        from . import cudnn_fallback

        def run() -> Any:
            if self.has_cudnns_dropout():
                raise CannotApply("the fallback cannot replay cuDNN's dropout")
            return (cudnn_fallback.backward if self._is_backward else cudnn_fallback.forward)(self._given)

        return Detour("fallback", FELL_BACK, run)


def _outline(value: object) -> object:
    return (value.shape, value.stride(), value.dtype, value.device) if isinstance(value, Tensor) else value


def _diagnose(error: Exception) -> Diagnosis | None:
    from gpuguard._attention.faults import describe
    from gpuguard._diagnosis import messages

    summary = "torch chooses cuDNN's attention, but cuDNN finds no plan for these inputs."
    fix = "Call `torch.backends.cuda.enable_cudnn_sdp(False)`, and leave CUDNN_ATTENTION out of any `sdpa_kernel(...)`."
    return describe("attention-inputs-unsupported", summary, fix) if messages.NO_CUDNN_PLAN.is_in(error) else None
