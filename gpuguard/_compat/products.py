"""Which cards torch's fp8 and grouped matrix products run on."""

from .toolkits import Release

FIRST_FP8 = 89


def products_in_doubt(torch: Release, arch: int) -> list[str]:
    """Before 2.5 the fp8 product had other arguments. Only in 2.8 is the grouped one for sm_90 alone."""
    scaled = ["_scaled_mm", "_scaled_mm_v2"] if arch < FIRST_FP8 and torch >= Release(2, 5) else []
    return scaled + ["_grouped_mm"] * (torch == Release(2, 8) and arch // 10 != 9)
