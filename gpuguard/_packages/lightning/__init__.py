"""Lightning, by the name of the helpers that it shares with torchmetrics."""

from gpuguard._core.integration import PatchPoint

from ..profile import Profile, quirks

PROFILE = Profile(
    "lightning-utilities",
    ("lightning_utilities", "lightning", "lightning_fabric", "pytorch_lightning"),
    __name__,
    integration=quirks(__name__, PatchPoint("lightning_utilities.core.imports", "guard:patch", releases=">=0.15")),
    tested=("0.15.2",),
)
