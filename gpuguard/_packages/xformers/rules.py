"""Which of xformers' operators work on which card, where it does not check that itself."""

import re
from collections.abc import Sequence

from gpuguard._compat.architectures import Target
from gpuguard._compat.attention import FIRST_FLASH, LAST_FLASH_3, why_cutlass_unsupported
from gpuguard._compat.toolkits import Release

# The extension that holds each family's kernels, where it is not xformers' main one.
BUNDLED = {
    "flshatt": ("xformers._C_flashattention",),
    "fa2": ("xformers._C_flashattention",),
    "fa3": ("xformers._C_flashattention3", "xformers.flash_attn_3._C"),
}


def family(operator: str) -> str:
    """What an xformers operator shares with its other direction: `fa2F@2.5.7-pt` and `fa2B@2.5.7-pt` are `fa2`."""
    return re.split(r"[FB](?![a-z])|@", operator)[0]


def is_torchs_own(operator: str) -> bool:
    return operator.endswith("-pt")


def why_operator_unsupported(operator: str, targets: Sequence[Target], gpu: int, cuda: Release | None = None) -> str:
    """Why an xformers operator must not run on this card, or "".

    `targets` are those of the library that holds its kernels; empty means unknown.
    """
    kind = family(operator)
    if kind == "fa3" and gpu > LAST_FLASH_3:
        return f"has no kernel beyond sm_{LAST_FLASH_3}, and on sm_{gpu} it would end the process"
    if kind in ("fa2", "fa3", "flshatt") and targets:
        fits = any(target.arch >= FIRST_FLASH and target.runs_on(gpu, cuda) for target in targets)
    else:
        fits = not targets or any(target.runs_on(gpu, cuda) for target in targets)
    if not fits:
        return f"was not built for sm_{gpu}"
    return why_cutlass_unsupported(targets, gpu, cuda) if kind == "cutlass" else ""
