"""xformers does without a FlashAttention that is absent, but its import dies on one that is there and does not fit."""

import sys
from types import ModuleType

from gpuguard._attention.faults import describe
from gpuguard._core import imports, policy
from gpuguard._core.ladder import Fault
from gpuguard._core.patches import Patches

from .rules import BUNDLED

_PACKAGE = "flash_attn"
_OWN_LIBRARIES = (*BUNDLED["fa2"], *BUNDLED["fa3"])


def import_without_flash(failure: imports.FailedImport, patches: Patches) -> ModuleType | None:
    """These modules look for their libraries before they register anything, so they can start again."""
    error = failure.error
    if not isinstance(error, ImportError) or not policy.is_guarded("xformers"):
        return None
    hidden: list[str] = []
    # Its own libraries fail along with its main extension, which the first attention call reports.
    if getattr(sys.modules.get("xformers._cpp_lib"), "_cpp_library_load_exception", None) and policy.allows("fallback"):
        hidden += _OWN_LIBRARIES
        with imports.hidden(*hidden):
            if module := failure.run_again():
                return module
    with imports.hidden(*hidden, _PACKAGE):
        module = failure.run_again()
    if module:
        _fault(error).record_repair("repaired by hiding flash-attn from xformers, which uses torch's own copy", error)
    return module


def _fault(error: ImportError) -> Fault:
    if error.path or error.name:  # the loader sets these; xformers' own check of the version does not
        diagnosis = describe("extension-abi-mismatch", "The installed flash-attn does not load.", error=str(error))
    else:
        diagnosis = describe("xformers-dependency", "xformers rejects the installed flash-attn.", error=str(error))
    return Fault(diagnosis, "xformers", "import xformers.ops", ImportError)
