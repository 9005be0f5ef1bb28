"""The doctor's row for the packages around torch."""

from gpuguard._packages.profile import quirks

INTEGRATION = quirks(__name__, doctor="doctor:DOCTOR")
