"""DeepSpeed."""

from ..profile import Profile

PROFILE = Profile(
    "deepspeed",
    ("deepspeed",),
    __name__,
    ("files",),
    words="deepspeed",
    compiled=("deepspeed",),
    has_source_in_index=True,
    needs_nvcc=True,
)
