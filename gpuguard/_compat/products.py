"""Which cards torch's fp8 and grouped matrix products run on."""

from .toolkits import Release

FIRST_FP8 = 89


def products_in_doubt(torch: Release, arch: int) -> list[str]:
    """Before 2.5 the fp8 product had other arguments. The grouped one was for sm_90 alone until 2.9."""
    scaled = ["_scaled_mm", "_scaled_mm_v2"] if arch < FIRST_FP8 and torch >= Release(2, 5) else []
    lacks_grouped = arch // 10 != 9 if torch < Release(2, 9) else arch < 80
    return scaled + ["_grouped_mm"] * (lacks_grouped and torch >= Release(2, 8))
