"""flash-attn 2 and FlashAttention 3, as the guard sees them."""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from gpuguard._attention import package_faults
from gpuguard._attention.arguments import Arguments, require, require_tensors
from gpuguard._attention.backends import gpu_arch, torch_cuda
from gpuguard._attention.library import Fallback, Inputs, Library
from gpuguard._compat.architectures import Target
from gpuguard._compat.attention import FIRST_FLASH
from gpuguard._compat.toolkits import Release
from gpuguard._core.record import Diagnosis
from gpuguard._machine.fatbins import read_targets

from . import KERNELS_2, KERNELS_3, fallback, kv_cache
from .call import PARAMETERS, FlashCall, read_call
from .rules import flash_3_steps, flash_attn_steps, why_flash_unsupported
from .validation import validate

_MAX_HEAD_SIZE = 256
_MAX_BACKWARD_HEAD_SIZE = 192  # before 2.8, larger heads may need sm_80 or sm_90 for the backward pass
_HELPERS = ("flash_attn_combine", "get_scheduler_metadata")


class Flash2(Library):
    site, title, switch, limit_errors = "flash_attn", "flash-attn", "dropout_p", (RuntimeError,)
    known_parameters = PARAMETERS
    functions: tuple[str, ...] = (
        *("flash_attn_func", "flash_attn_qkvpacked_func", "flash_attn_kvpacked_func", "flash_attn_with_kvcache"),
        *("flash_attn_varlen_func", "flash_attn_varlen_qkvpacked_func", "flash_attn_varlen_kvpacked_func"),
    )
    is_flash_3 = False
    kernels: tuple[str, ...] = KERNELS_2

    def __init__(self, module: ModuleType, release: Release = Release(2, 8)) -> None:  # noqa: B008
        self.release = release
        self.advice = flash_3_steps if self.is_flash_3 else flash_attn_steps
        self.pads_packed_lse = release < Release(2, 6)
        self._attend = vars(module).get("flash_attn_func")

    def prepare(self, function: str, given: Arguments) -> Fallback:
        call = self._read(given)
        validate(call)
        if why_not := fallback.why_no_fallback(call):
            return Fallback(lambda: None, why_not)
        if call.has_cache:
            update = kv_cache.plan(call)
            return Fallback(lambda: self._returned(call, *kv_cache.run(update)), "", call.k_new is not None)
        return Fallback(lambda: self._returned(call, *fallback.attend(call, fallback.varlen_packing(call))))

    def _read(self, given: Arguments) -> FlashCall:
        return read_call(given, is_flash_3=False)

    def _returned(self, call: FlashCall, out: Tensor, lse: Tensor | None) -> Any:
        if lse is None:
            return out
        if call.has_cache:
            return out, lse
        if self.pads_packed_lse and call.cu_seqlens_q is not None:
            lse = fallback.lse_by_sequence(lse, call)
        return out, lse, out.new_empty(0)  # without dropout, the kernel returns no weights

    @functools.cached_property
    def _targets(self) -> tuple[Target, ...]:
        files = (getattr(sys.modules.get(name), "__file__", None) for name in self.kernels)
        return next((read_targets(Path(file)) for file in files if file), ())

    def precheck(self, function: str, inputs: Inputs) -> Diagnosis | None:
        if inputs.device.type != "cuda" or not torch.version.cuda:
            return None
        arch = gpu_arch(inputs.device)
        if reason := why_flash_unsupported(self._targets, arch, torch_cuda(), is_flash_3=self.is_flash_3):
            return self._wrong_card(reason)
        is_large = _MAX_BACKWARD_HEAD_SIZE < inputs.head_size <= _MAX_HEAD_SIZE and self.release < Release(2, 8)
        if inputs.is_training and is_large and arch not in (80, 90) and not self.likely_limit(function, inputs):
            try:
                self._sample_call(inputs).sum().backward()
            except RuntimeError as error:
                if type(error) is not RuntimeError:  # out of memory
                    raise
                return package_faults.unsupported_inputs(self.title, inputs, "backward kernel")
        return None

    def likely_limit(self, function: str, inputs: Inputs) -> Diagnosis | None:
        if inputs.device.type != "cuda" or function in _HELPERS:
            return None
        if torch.version.cuda and (arch := gpu_arch(inputs.device)) < FIRST_FLASH:
            return self._wrong_card(f"needs sm_{FIRST_FLASH} or later, and this card is sm_{arch}")
        is_odd = self.is_flash_3 and inputs.head_size % 8 != 0  # flash-attn 2 pads
        if inputs.dtype in (torch.float32, torch.float64) or inputs.head_size > _MAX_HEAD_SIZE or is_odd:
            return package_faults.unsupported_inputs(self.title, inputs)
        return None

    def try_sample(self, function: str, original: Callable[..., Any], inputs: Inputs) -> None:
        self._sample_call(inputs)

    def _sample_call(self, inputs: Inputs) -> Any:
        assert self._attend is not None
        sample, dropout = inputs.sample(1, 8, 1), {"dropout_p": 0.5} if inputs.has_dropout else {}
        with torch.random.fork_rng([inputs.device]):
            result = self._attend(sample, sample, sample, **dropout)
        return result[0] if isinstance(result, tuple) else result

    def _wrong_card(self, reason: str) -> Diagnosis:
        built = {"built for": " ".join(map(str, self._targets))}
        return package_faults.with_fitting_build(
            "attention-kernel-wrong-arch", f"{self.title} {reason}.", self.advice, **built
        )


class Flash3(Flash2):
    title, is_flash_3, kernels = "FlashAttention 3", True, KERNELS_3
    functions = (
        *("flash_attn_func", "flash_attn_qkvpacked_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"),
        *_HELPERS,
    )

    def __init__(self, module: ModuleType, *, always_returns_lse: bool | None = None) -> None:
        super().__init__(module, Release(3, 0))
        self.always_returns_lse = _returns_a_pair(module) if always_returns_lse is None else always_returns_lse

    def lead(self, parameters: tuple[str, ...]) -> str:
        return "cache_seqlens" if parameters[0] == "batch_size" else parameters[0]

    def unknown_parameters(self, function: str, parameters: tuple[str, ...]) -> tuple[str, ...]:
        return () if function in _HELPERS else super().unknown_parameters(function, parameters)

    def prepare(self, function: str, given: Arguments) -> Fallback:
        if function == "get_scheduler_metadata":  # only the kernels read it, and they take None too
            return Fallback(lambda: None)
        if function == "flash_attn_combine":
            return _prepare_combine(given)
        return super().prepare(function, given)

    def _read(self, given: Arguments) -> FlashCall:
        is_pair = self.always_returns_lse and "q" in given and "k_cache" not in given
        return read_call({**given, "return_attn_probs": True} if is_pair else given, is_flash_3=True)

    def _returned(self, call: FlashCall, out: Tensor, lse: Tensor | None) -> Any:
        if lse is None:
            return out
        return (out, lse, lse.new_empty(0), lse.new_empty(0)) if call.has_cache else (out, lse)  # two work buffers


def _returns_a_pair(module: ModuleType) -> bool:
    """Until mid 2025 it returned the log-sum-exp unasked. No version or argument marks the change."""
    forward = getattr(vars(module).get("FlashAttnFunc"), "forward", None)
    if forward is None or "return_softmax" in forward.__code__.co_varnames:
        return False
    return [each.opname for each in dis.get_instructions(forward)][-2:] == ["BUILD_TUPLE", "RETURN_VALUE"]


def _prepare_combine(given: Arguments) -> Fallback:
    require_tensors(given, ("out_partial", "lse_partial"))
    require_tensors(given, ("out",), may_be_none=True)
    parts, lse_parts, target = given["out_partial"], given["lse_partial"], given.get("out")
    require(parts.dtype == lse_parts.dtype == torch.float32, "Attention combine function only support fp32 data type")
    require(parts.dim() == 5 and parts.shape[:-1] == lse_parts.shape, "lse_partial must have the shape of out_partial")
    dtype = given.get("out_dtype") or parts.dtype
    require(target is None or (target.dtype, target.shape) == (dtype, parts.shape[1:]), "out does not fit the result")

    def run() -> tuple[Tensor, Tensor]:
        out, lse = fallback.combine(parts.detach(), lse_parts.detach(), dtype)
        return out if target is None else target.copy_(out), lse

    return Fallback(run, "", target is not None)
