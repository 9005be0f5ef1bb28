"""The CUDA libraries of the wheels are loaded where the loader would take others, or find none."""

from gpuguard._core.integration import PatchPoint
from gpuguard._packages.profile import quirks

INTEGRATION = quirks(
    __name__,
    PatchPoint("torch", "shadowed:load_torchs_own", "before"),
    PatchPoint("torch", "shadowed:load_remaining"),
    PatchPoint("ctypes", "loader:patch_ctypes"),
    PatchPoint("importlib.machinery", "loader:patch_extension_loader"),
    doctor="doctor:DOCTOR",
)
