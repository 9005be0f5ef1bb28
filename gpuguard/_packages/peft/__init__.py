"""peft."""

from ..profile import Profile

PROFILE = Profile(
    "peft",
    ("peft",),
    __name__,
    ("files",),
    may_be_hidden=False,
    answers="peft.import_utils",
    raises_at_rejected=True,
    needs_nvcc=False,  # it builds for a rare adapter, and goes on in torch if that fails
)
