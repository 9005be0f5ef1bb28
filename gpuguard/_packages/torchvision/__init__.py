"""torchvision."""

from gpuguard._core.integration import PatchPoint

from ..profile import Profile, quirks

_POINTS = (
    PatchPoint("torchvision.extension", "guard:supply_operators"),
    PatchPoint("torchvision.extension", "guard:import_for_another_cuda", "failure"),
    PatchPoint("torchvision.ops.roi_align", "guard:prefer_operator"),
)
PROFILE = Profile(
    "torchvision",
    ("torchvision",),
    __name__,
    ("builds", "files", "causes"),
    quirks(__name__, *_POINTS),
    tested=("0.21.0", "0.23.0", "0.29.2"),
    words="torchvision",
    compiled=("torchvision",),
    has_fallback=True,
    kernels="_C*.*",
)
