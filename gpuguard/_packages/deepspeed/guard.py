"""DeepSpeed asks nvcc for its version as it is imported."""

from gpuguard._core import policy
from gpuguard._core.patches import Patches
from gpuguard._machine.suspects import has_gpu

from ..profile import SITE


def supply_toolkit(patches: Patches) -> None:
    if policy.is_guarded(SITE) and has_gpu():
        from gpuguard._integrations.extensions.toolkit import supply_to

        supply_to("deepspeed")
