"""diffusers."""

from ..profile import Profile

PROFILE = Profile(
    "diffusers",
    ("diffusers",),
    __name__,
    ("files",),
    tested=("0.35.2",),
    title="diffusers",
    shown_by=("diffusers/{models|pipelines}",),
    may_be_hidden=False,
    answers="diffusers.utils.import_utils",
)
