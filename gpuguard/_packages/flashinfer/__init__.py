"""FlashInfer."""

from gpuguard._core.integration import PatchPoint

from ..profile import Profile, quirks

_POINTS = (
    PatchPoint("flashinfer", "guard:supply_toolkit", "before"),
    PatchPoint("flashinfer.jit.core", "guard:renew_build_files", releases=">=0.4"),
    PatchPoint("vllm", "guard:hide_from_vllm", "before"),
)
PROFILE = Profile(
    "flashinfer-python",
    ("flashinfer",),
    __name__,
    ("files",),
    quirks(__name__, *_POINTS),
    words="flashinfer",
    compiled=("flashinfer",),
    is_attention=True,
    needs_nvcc=True,
    prebuilt_in="flashinfer-jit-cache",
)
