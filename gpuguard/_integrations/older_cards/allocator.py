"""torch reads its choice of allocator as it loads, and cudaMallocAsync then fails on a card without memory pools."""

import os
import re

from gpuguard._core import policy
from gpuguard._core.ladder import Fault
from gpuguard._core.patches import Patches
from gpuguard._machine.gpus import ALLOCATOR_VARIABLES, lack_memory_pools

from . import SITE

_ASYNC = re.compile(r"(backend\s*:\s*)cudaMallocAsync")
_REPAIR = "repaired by choosing torch's own allocator"


def choose(patches: Patches) -> None:
    chosen = {name: value for name in ALLOCATOR_VARIABLES if _ASYNC.search(value := os.environ.get(name, ""))}
    if chosen and policy.is_guarded(SITE) and lack_memory_pools():
        from gpuguard._diagnosis.catalogue import describe

        Fault(describe("async-allocator-unsupported"), SITE, "import torch").record_repair(_REPAIR)
        os.environ.update({name: _ASYNC.sub(r"\1native", value) for name, value in chosen.items()})
