"""xformers' memory-efficient attention."""

from gpuguard._core.integration import Integration, PatchPoint

INTEGRATION = Integration(
    "xformers",
    __name__,
    (
        PatchPoint("xformers.ops.fmha", "guard:patch"),
        PatchPoint("mslk.attention.fmha", "guard:patch", releases=None),
        PatchPoint("xformers.ops.fmha.flash", "flash_import:import_without_flash", "failure"),
        PatchPoint("xformers.ops.fmha.flash3", "flash_import:import_without_flash", "failure", releases=">=0.0.29"),
        PatchPoint("mslk.attention.fmha.flash", "flash_import:import_without_flash", "failure", releases=None),
        PatchPoint("xformers.ops", "missing:supply_attention"),
    ),
    doctor="doctor:DOCTOR",
)
