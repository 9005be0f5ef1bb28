"""mmcv."""

from gpuguard._core.integration import Integration, PatchPoint

from ..profile import ASTRAL, Profile

_POINTS = (
    PatchPoint("mmcv.utils.ext_loader", "guard:patch_loader"),
    PatchPoint("mmcv.ops.multi_scale_deform_attn", "guard:patch_attention"),
)
PROFILE = Profile(
    "mmcv",
    ("mmcv",),
    __name__,
    ("files",),
    Integration("extensions", __name__, _POINTS, is_bypassed_on_retry=False),
    words="mmcv",
    compiled=("mmcv",),
    kernels="_ext.*",
    prebuilt_at=ASTRAL,
    has_source_in_index=True,
)
