"""GroundingDINO."""

from gpuguard._core.integration import Integration, PatchPoint

from ..profile import Profile

_ATTENTION = PatchPoint("groundingdino.models.GroundingDINO.ms_deform_attn", "guard:patch")
PROFILE = Profile(
    "groundingdino",
    ("groundingdino",),
    __name__,
    ("files",),
    Integration("extensions", __name__, (_ATTENTION,), is_bypassed_on_retry=False),
    has_fallback=True,
    kernels="_C.*",
)
