"""transformers."""

from ..profile import Profile

PROFILE = Profile(
    "transformers",
    ("transformers",),
    __name__,
    tested=("4.57.1", "5.27.1"),
    title="transformers",
    shown_by=("transformers/{models|modeling_|integrations|generation|trainer}", "has been toggled on"),
    may_be_hidden=False,
    answers="transformers.utils.import_utils",
    needs_nvcc=False,  # it builds for a rare model, and goes on in torch if that fails
)
