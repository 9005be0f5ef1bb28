"""An optional package that cannot be imported is absent to the libraries that look for it."""

from gpuguard._core.integration import PatchPoint
from gpuguard._packages import COMPANIONS, PROFILES, profile_of
from gpuguard._packages.profile import quirks

# The libraries that import whichever optional package they find, and the module in which each looks.
SEEKERS = {each.name: each.answers for each in PROFILES if each.answers}
_ENTRIES = filter(None, (profile_of(name).entry for name in COMPANIONS))

INTEGRATION = quirks(
    __name__,
    PatchPoint("importlib.util", "lookups:watch"),
    *(PatchPoint(module, "lookups:hide_rejected") for name, module in SEEKERS.items() if profile_of(name).parts),
    *(PatchPoint(f"{name}.*", "failures:import_without_culprit", "failure") for name in SEEKERS),
    *(PatchPoint(name, "failures:explain", "failure") for name in (*COMPANIONS, *_ENTRIES)),
    *(PatchPoint(module, "refusals:let_through") for module in SEEKERS.values()),
)
