"""Keeps PyTorch jobs running on a mismatched GPU toolchain, and names the cause and the fix.

Importing this package turns the guards on. It imports no torch, starts no process and does not touch CUDA.
"""

from . import _lifecycle
from ._diagnosis.api import diagnose
from ._diagnosis.checks import check
from ._diagnosis.record import Diagnosis
from ._errors import GuardError
from ._events import report
from ._executor import eager
from ._fallbacks.twins import register_fallback
from ._lifecycle import configure, install, uninstall
from ._scope import guard

__version__ = "0.1.0"
__all__ = [
    "Diagnosis",
    "GuardError",
    "check",
    "configure",
    "diagnose",
    "eager",
    "guard",
    "install",
    "register_fallback",
    "report",
    "uninstall",
]

_lifecycle.start()
