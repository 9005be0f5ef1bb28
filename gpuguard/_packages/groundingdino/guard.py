"""GroundingDINO's only kernel is deformable attention. Some of its forks have dropped that for the torch version."""

from types import ModuleType

from gpuguard._core.patches import Patches
from gpuguard._integrations.extensions import deformable


def patch(attention: ModuleType, patches: Patches) -> None:
    if hasattr(attention, "MultiScaleDeformableAttnFunction"):
        deformable.serve(attention, getattr(attention, "_C", None), "groundingdino", patches)
