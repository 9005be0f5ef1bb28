"""Any library that is compiled against torch: one without code for the card, and one that is built at run time."""

from gpuguard._core.integration import Integration, PatchPoint

SITE = "extensions"
INTEGRATION = Integration(
    SITE,
    __name__,
    (PatchPoint("torch", "loading:watch"), PatchPoint("torch.utils.cpp_extension", "building:patch")),
    is_bypassed_on_retry=False,
)
