"""bitsandbytes."""

from gpuguard._core.integration import PatchPoint

from ..profile import Profile, quirks

PROFILE = Profile(
    "bitsandbytes",
    ("bitsandbytes",),
    __name__,
    ("builds", "files", "causes"),
    quirks(__name__, PatchPoint("bitsandbytes.*", "guard:supply_perf_model", "failure")),
    tested=("0.44.1", "0.48.2"),
    words="bitsandbytes",
    compiled=("bitsandbytes",),
    kernels="libbitsandbytes_cuda{cuda}.*",
    imports_without_kernels=True,
)
