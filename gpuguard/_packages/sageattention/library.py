"""SageAttention, as the guard sees it."""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from gpuguard._attention import package_faults
from gpuguard._attention.arguments import Arguments
from gpuguard._attention.backends import gpu_arch
from gpuguard._attention.library import Fallback, Inputs, Library
from gpuguard._core.record import Diagnosis

from . import fallback
from .rules import sage_steps, why_sage_unsupported

_SAMPLE_LENGTH = 128


class Sage(Library):
    site, title, switch, uses_triton = "sageattention", "SageAttention", "is_causal", True
    limit_errors = (AssertionError, ValueError)
    known_parameters = fallback.PARAMETERS
    # Most entry points swallow a mask and ignore it. Callers such as ComfyUI pass one, and mean it.
    undeclared_parameters = ("attn_mask",)

    def __init__(self, package: ModuleType) -> None:
        names = vars(package).items()
        self.functions = tuple(name for name, value in names if name.startswith("sageattn") and callable(value))
        self.is_sage_1 = "sageattn_qk_int8_pv_fp16_triton" not in self.functions

    def prepare(self, function: str, given: Arguments) -> Fallback:
        return fallback.prepare(given, runs_on_triton=self.is_sage_1 or function.endswith("_triton"))

    def precheck(self, function: str, inputs: Inputs) -> Diagnosis | None:
        is_nvidia = inputs.device.type == "cuda" and torch.version.cuda
        if is_nvidia and (reason := why_sage_unsupported(function, gpu_arch(inputs.device))):
            return package_faults.with_fitting_build("attention-kernel-wrong-arch", f"{function} {reason}.", sage_steps)
        return None

    def likely_limit(self, function: str, inputs: Inputs) -> Diagnosis | None:
        dtypes = (torch.float16, torch.bfloat16, *([torch.float32] if self.is_sage_1 else []))
        if inputs.dtype in dtypes and inputs.head_size in (64, 128):
            return None
        return package_faults.unsupported_inputs(self.title, inputs)

    def try_sample(self, function: str, original: Callable[..., Any], inputs: Inputs) -> None:
        is_packed = "cu_seqlens_q" in inspect.signature(original).parameters
        shape = (_SAMPLE_LENGTH, 1) if is_packed else (1, 1, _SAMPLE_LENGTH)
        given: Arguments = {name: inputs.sample(*shape).detach() for name in "qkv"}
        if is_packed:
            starts = torch.tensor([0, _SAMPLE_LENGTH], dtype=torch.int32, device=inputs.device)
            given |= {"cu_seqlens_q": starts, "cu_seqlens_k": starts}
            given |= {"max_seqlen_q": _SAMPLE_LENGTH, "max_seqlen_k": _SAMPLE_LENGTH}
        self.try_on_copies(original, {**given, "is_causal": inputs.is_causal})

    def try_on_copies(self, original: Callable[..., Any], given: Arguments) -> None:
        """Sage 1 subtracts the mean from `k`, in place, before its first kernel can fail."""
        if not isinstance(given.get("k"), torch.Tensor):
            return
        with torch.no_grad():
            result = original(**{**given, "k": given["k"].clone()})
            # Sage 2 does not check its launches, so one that failed is reported by the next of torch's.
            (result[0] if isinstance(result, tuple) else result).zero_()

    def why_no_fallback_after_failure(self, given: Arguments) -> str:
        """A shift of the keys alone changes no attention weight."""
        tensors = [given[name] for name in "qv" if isinstance(given[name], torch.Tensor)]
        if self.is_sage_1 and given.get("smooth_k") and any(_may_overlap(given["k"], other) for other in tensors):
            return "a call whose q or v SageAttention has already changed through k"
        return ""


def _may_overlap(key: torch.Tensor, other: torch.Tensor) -> bool:
    """The slices of one packed tensor share its memory, but start at different places."""
    return key.data_ptr() == other.data_ptr()
