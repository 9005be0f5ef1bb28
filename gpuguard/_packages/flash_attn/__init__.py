"""flash-attn 2 and FlashAttention 3."""

from gpuguard._core.integration import Integration, PatchPoint, When

from ..profile import Profile

FLASH_2 = "flash_attn.flash_attn_interface"
FLASH_3 = ("flash_attn_interface", "flash_attn_3.flash_attn_interface", "hopper.flash_attn_interface")
KERNELS_2 = ("flash_attn_2_cuda",)  # the compiled modules, by all the names that they have had
KERNELS_3 = ("flash_attn_3._C", "flash_attn_3_cuda", "flashattn_hopper_cuda")
VERSION = "2.8.3"  # the release that the supplied package follows
DIRECT_CALLERS = ("xformers.ops.fmha.flash", "mslk.attention.fmha.flash")  # of the compiled modules


def _any_of(modules: tuple[str, ...], function: str, when: When = "after") -> list[PatchPoint]:
    return [PatchPoint(module, function, when, releases=None) for module in modules]


_POINTS = (
    PatchPoint(FLASH_2, "guard:patch"),
    PatchPoint(FLASH_2, "broken_import:import_without_kernels", "failure"),
    *_any_of(FLASH_3, "guard:patch"),
    *_any_of(FLASH_3, "broken_import:import_without_kernels", "failure"),
    PatchPoint("flash_attn.ops.triton.rotary", "broken_import:import_without_triton", "failure", releases=">=2.8"),
    *_any_of(DIRECT_CALLERS, "hiding:hide_stand_in", "before"),
    *_any_of(DIRECT_CALLERS, "hiding:show_stand_in"),
    *_any_of(DIRECT_CALLERS, "hiding:show_stand_in", "failure"),
    PatchPoint("transformers.modeling_utils", "for_transformers:patch"),
    PatchPoint("diffusers.models.attention_dispatch", "for_diffusers:patch", releases=">=0.35"),
)

PROFILE = Profile(
    "flash-attn",
    ("flash_attn", "flash_attn_interface"),
    __name__,
    ("causes",),
    Integration("flash_attn", __name__, _POINTS, provide="provide:provide", doctor="doctor:DOCTOR"),
    tested=(VERSION,),
    other_names=("flash-attn-3",),
    words=r"flash[_ -]?att(?:n|ention)",
    compiled=("flash_attn",),
    is_attention=True,
    may_be_hidden=False,
    has_source_in_index=True,
)
