"""FlashInfer."""

from ..profile import Profile

PROFILE = Profile(
    "flashinfer-python",
    ("flashinfer",),
    __name__,
    ("files",),
    words="flashinfer",
    compiled=("flashinfer",),
    is_attention=True,
    needs_nvcc=True,
    prebuilt_in="flashinfer-jit-cache",
)
