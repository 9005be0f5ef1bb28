"""SGLang, by the name of its compiled part."""

from ..profile import Profile

PROFILE = Profile(
    "sgl-kernel",
    ("sgl_kernel", "sglang"),
    __name__,
    ("causes",),
    words=r"sgl.kernel",
    compiled=("sgl_kernel",),
    title="SGLang",
    shown_by=("sglang/srt",),
)
