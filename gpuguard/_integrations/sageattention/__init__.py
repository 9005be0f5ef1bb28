"""SageAttention 1 and 2."""

from gpuguard._core.integration import Integration, PatchPoint

VERSION = "2.2.0"  # the release that the supplied package follows

INTEGRATION = Integration(
    "sageattention",
    __name__,
    (
        PatchPoint("sageattention", "guard:patch"),
        PatchPoint("sageattention", "guard:import_without_kernels", "failure"),
        PatchPoint("diffusers.models.attention_dispatch", "guard:patch_diffusers", releases=">=0.35"),
    ),
    provide="provide:provide",
    doctor="doctor:DOCTOR",
)
