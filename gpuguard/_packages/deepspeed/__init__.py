"""DeepSpeed."""

from gpuguard._core.integration import PatchPoint

from ..profile import Profile, quirks

PROFILE = Profile(
    "deepspeed",
    ("deepspeed",),
    __name__,
    ("files",),
    quirks(__name__, PatchPoint("deepspeed", "guard:supply_toolkit", "before")),
    words="deepspeed",
    compiled=("deepspeed",),
    has_source_in_index=True,
    needs_nvcc=True,
)
