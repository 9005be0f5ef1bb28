"""torchcodec."""

from ..profile import Profile

PROFILE = Profile(
    "torchcodec",
    ("torchcodec",),
    __name__,
    ("builds", "files", "causes"),
    tested=("0.7.0",),
    words="torchcodec",
    compiled=("torchcodec",),
    missing_code="torchcodec-missing",
)
