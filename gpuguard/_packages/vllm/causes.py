"""What vLLM prints, and how it is reinstalled."""

import functools

from gpuguard._diagnosis.catalogue.advice import reinstall_with_torch
from gpuguard._diagnosis.catalogue.entries import ErrorPattern

FIXES = {"extension-abi-mismatch": functools.partial(reinstall_with_torch, "vllm")}
PATTERNS = (
    ErrorPattern(
        "extension-abi-mismatch",
        "'_OpNamespace' '{_C|_moe_C|_C_cache_ops}' object has no attribute",
        "'_OpNamespace' '_vllm_fa{PATH}' object has no",
        "No module named 'vllm._C'{END}",
    ),
    ErrorPattern("extension-lacks-gpu-arch", "No compiled {cutlass_scaled_mm|nvfp4} ... {capability|kernel}"),
    ErrorPattern(
        "attention-kernel-wrong-arch",
        "{FlashAttention|FA2|FA3} is only supported on {devices with compute capability|Hopper|Ampere}",
        unless=("Cannot use FA version",),  # it says so at each start on an older card, and takes another backend
    ),
)
