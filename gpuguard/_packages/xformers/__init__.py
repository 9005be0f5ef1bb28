"""xformers, and mslk, which holds the attention of its recent releases."""

from gpuguard._core.integration import Integration, PatchPoint

from ..profile import SITE, Profile

_POINTS = (
    PatchPoint("xformers.ops.fmha", "guard:patch"),
    PatchPoint("mslk.attention.fmha", "guard:patch", releases=None),
    PatchPoint("xformers.ops.fmha.flash", "flash_import:import_without_flash", "failure"),
    PatchPoint("xformers.ops.fmha.flash3", "flash_import:import_without_flash", "failure", releases=">=0.0.29"),
    PatchPoint("mslk.attention.fmha.flash", "flash_import:import_without_flash", "failure", releases=None),
    PatchPoint("xformers.ops", "missing:supply_attention"),
    PatchPoint("xformers.triton.vararg_kernel", "kernel_source:patch", site=SITE, releases=">=0.0.23,<0.0.33"),
)

PROFILE = Profile(
    "xformers",
    ("xformers", "mslk"),
    __name__,
    ("builds", "files", "causes"),
    Integration("xformers", __name__, _POINTS, doctor="doctor:DOCTOR"),
    tested=("0.0.23.post1", "0.0.29.post3", "0.0.30", "0.0.32.post2", "0.0.36"),
    other_names=("mslk",),
    words=r"xformers|_c_flashattention|memory_efficient_attention|cannot set attribute '?src|jitfunction._set_src",
    compiled=("xformers", "mslk", "_C_flashattention"),
    clues=("xFormers was built for: ... PyTorch {built_for} with CUDA {N} (you have {torch})",),
    is_attention=True,
    entry="xformers.ops",
    imports_without_kernels=True,
)
