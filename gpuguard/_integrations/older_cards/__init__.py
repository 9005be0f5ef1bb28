"""What a card that torch supports may still lack: the newer matrix products, and memory pools."""

from gpuguard._core.integration import Integration, PatchPoint

SITE = "device"
INTEGRATION = Integration(
    SITE,
    __name__,
    (PatchPoint("torch", "allocator:choose", "before"), PatchPoint("torch", "guard:patch")),
    is_bypassed_on_retry=False,
    doctor="doctor:DOCTOR",
)
