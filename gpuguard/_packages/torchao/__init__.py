"""torchao."""

from ..profile import Profile

PROFILE = Profile(
    "torchao",
    ("torchao",),
    __name__,
    ("builds", "causes"),
    tested=("0.18.0",),
    words="torchao",
    compiled=("torchao",),
    misfit_code="torchao-version-mismatch",
    imports_without_kernels=True,
)
