"""Which attention kernels work on which card. These are the limits that the libraries themselves do not check."""

import bisect
from collections.abc import Sequence

from .architectures import Target
from .toolkits import Release

# Earlier releases of torch may send bfloat16 to a kernel that cards below sm_80 lack.
CHECKS_DTYPE_FROM = Release(2, 3)
FIRST_FLASH = 80  # also the first with bfloat16, and with cuDNN's attention
LAST_FLASH_3 = 90

# CUTLASS attention has one set of kernels for the cards below each of these, and one for the rest.
_CUTLASS_GENERATIONS = (70, 75, 80)


def why_cutlass_unsupported(targets: Sequence[Target], gpu: int, cuda: Release | None = None) -> str:
    """The host picks a kernel by the card, but its body exists only in code compiled for that generation.

    From another generation's PTX the launch succeeds, prints "FATAL: kernel ... was built for" and writes nothing.
    """
    usable = [target for target in targets if target.runs_on(gpu, cuda)]
    if not usable:
        return ""
    loaded = max(usable, key=lambda target: (not target.is_ptx, target.arch))
    if bisect.bisect(_CUTLASS_GENERATIONS, loaded.arch) == bisect.bisect(_CUTLASS_GENERATIONS, gpu):
        return ""
    return f"was built for sm_{loaded.arch}, and on sm_{gpu} it would return garbage"
