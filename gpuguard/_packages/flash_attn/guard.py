"""The guard on the public functions of flash-attn 2 and FlashAttention 3."""

import sys
from types import ModuleType

from gpuguard._attention.function_guard import guard_functions
from gpuguard._attention.supplied import is_supplied
from gpuguard._compat.toolkits import Release
from gpuguard._core.patches import Patches

from . import FLASH_2, VERSION, stand_ins
from .hiding import without_kernels
from .library import Flash2, Flash3

_FIRST_ALIGNED_TO_THE_END = Release(2, 1)  # 2.0 starts the causal mask at the first key, and 1.x has other functions


def patch(interface: ModuleType, patches: Patches) -> None:
    name = interface.__name__
    if not is_supplied(interface) and "FlashAttnFunc" not in vars(interface):
        return  # a program's own module of that name
    if name == FLASH_2:
        release = Release.parse(getattr(sys.modules.get("flash_attn"), "__version__", VERSION))
        if release < _FIRST_ALIGNED_TO_THE_END:
            return
        library = Flash2(interface, release)
    else:
        library = Flash3(interface)
    if is_supplied(interface):
        library.unusable = stand_ins.why_missing(is_flash_3=library.is_flash_3)
    elif diagnosis := without_kernels.get(name):
        library.unusable = lambda: diagnosis
    guard_functions(library, interface, patches)
