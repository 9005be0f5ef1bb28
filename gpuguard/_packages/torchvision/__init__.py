"""torchvision."""

from ..profile import Profile

PROFILE = Profile(
    "torchvision",
    ("torchvision",),
    __name__,
    ("builds", "files", "causes"),
    tested=("0.21.0",),
    words="torchvision",
    compiled=("torchvision",),
    kernels="_C*.*",
)
