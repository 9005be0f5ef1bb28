"""SageAttention 1 and 2."""

from gpuguard._core.integration import Integration, PatchPoint

from ..profile import Profile

VERSION = "2.2.0"  # the release that the supplied package follows

_POINTS = (
    PatchPoint("sageattention", "guard:patch"),
    PatchPoint("sageattention", "guard:import_without_kernels", "failure"),
    PatchPoint("diffusers.models.attention_dispatch", "guard:patch_diffusers", releases=">=0.35"),
)

PROFILE = Profile(
    "sageattention",
    ("sageattention",),
    __name__,
    ("causes",),
    Integration("sageattention", __name__, _POINTS, provide="provide:provide", doctor="doctor:DOCTOR"),
    tested=("1.0.6",),
    words=r"sage[_ -]?att(?:n|ention)|_qattn|sm\d\d kernel is not",
    compiled=("sageattention", "sageattn", "spas_sage"),
    is_attention=True,
    may_be_hidden=False,
    uses_triton=True,
)
