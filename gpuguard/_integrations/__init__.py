"""The guards of torch and Triton, and the mechanisms that name no package. The packages' own are in `_packages`.

The sites, the retry's safe paths and the doctor's rows derive from this list.
"""

from gpuguard._packages import PROFILES

from . import companions, compile, cuda_libraries, device, extensions, hiding, older_cards, sdpa, triton

# In the order in which a job meets their faults, which is also the doctor's.
INTEGRATIONS = (
    *(each.INTEGRATION for each in (device, compile, triton, sdpa)),
    *(each.integration for each in PROFILES if each.integration and each.has_own_row),
    *(each.INTEGRATION for each in (companions, hiding, cuda_libraries, extensions, older_cards)),
    *(each.integration for each in PROFILES if each.integration and not each.has_own_row),
)
