"""Whether torch's own FlashAttention can run on a GPU."""

import sys
from types import ModuleType

from gpuguard._compat.attention import FIRST_FLASH


def lacks_flash(torch: ModuleType, arch: int) -> bool:
    is_built = getattr(torch.backends.cuda, "is_flash_attention_available", lambda: sys.platform != "win32")
    return arch < FIRST_FLASH or not is_built()
