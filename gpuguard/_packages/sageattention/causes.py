"""What SageAttention prints, and how it is installed."""

from gpuguard._core.fixes import Install, Note, Run
from gpuguard._diagnosis.catalogue.advice import provide_or_install, the_torch
from gpuguard._diagnosis.catalogue.entries import ErrorPattern, Evidence
from gpuguard._diagnosis.commands import Advice, Shell


def _install(evidence: Evidence, shell: Shell) -> Advice:
    triton = "Triton (triton-windows)" if shell.is_windows else "Triton"
    return provide_or_install("SageAttention", f"{triton}, and sm_80 or later", Install(("sageattention>=1.0.6",)))


def _match_build(evidence: Evidence, shell: Shell) -> Advice:
    """The index has only version 1, which is not compiled."""
    opening = f"SageAttention 2 needs a wheel built for {the_torch(evidence)} and its CUDA. Version 1 runs on any:"
    return [Note(opening), Run(("pip", "install", "--force-reinstall", "--no-deps", "sageattention==1.0.6"))]


FIXES = {
    "attention-package-missing": _install,
    "extension-abi-mismatch": _match_build,
    "attention-inputs-unsupported": ("sageattention takes only float16 and bfloat16, and limits the head size.",),
    "gpu-too-old-for-triton": ("SageAttention needs sm_80 or later: use `scaled_dot_product_attention` in its place.",),
}
PATTERNS = (
    ErrorPattern(
        "extension-abi-mismatch",
        "name '_qattn_sm{80|89|90}' is not defined",
        "DLL load failed while importing {_fused|_qattn}",
    ),
    ErrorPattern("extension-abi-mismatch attention-kernel-wrong-arch", "SM{N} kernel is not available"),
    ErrorPattern(
        "attention-kernel-wrong-arch",
        "{SageAttention|Sage Attention} {requires|only supports} {sm|compute capability|Ampere}",
    ),
)
