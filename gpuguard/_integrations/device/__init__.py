"""The GPU itself: a card that torch has no code for, and a CUDA that does not start."""

from gpuguard._core.integration import Integration, PatchPoint

INTEGRATION = Integration(
    "device",
    __name__,
    (PatchPoint("torch", "guard:patch"),),
    on_forced="guard:on_forced",
    is_bypassed_on_retry=False,
    doctor="doctor:DOCTOR",
)
