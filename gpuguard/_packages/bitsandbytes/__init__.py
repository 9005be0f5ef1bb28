"""bitsandbytes."""

from gpuguard._core.integration import Integration, PatchPoint

from ..profile import SITE as COMPANIONS_SITE
from ..profile import Profile

SITE = "bitsandbytes"
_POINTS = (
    PatchPoint("bitsandbytes.*", "guard:supply_perf_model", "failure", COMPANIONS_SITE),
    PatchPoint("bitsandbytes.cextension", "native:patch"),
)
PROFILE = Profile(
    "bitsandbytes",
    ("bitsandbytes",),
    __name__,
    ("builds", "files", "causes"),
    Integration(SITE, __name__, _POINTS, is_bypassed_on_retry=False),
    tested=("0.44.1", "0.48.2"),
    words="bitsandbytes",
    compiled=("bitsandbytes",),
    kernels="libbitsandbytes_cuda{cuda}.*",
    imports_without_kernels=True,
)
