"""A Triton that cannot be imported, which would take Dynamo with it, and with Dynamo even torch.optim."""

import importlib
import sys

from gpuguard._core import policy
from gpuguard._core.ladder import Fault
from gpuguard._core.patches import Patches
from gpuguard._core.record import Diagnosis
from gpuguard._diagnosis import messages
from gpuguard._diagnosis.catalogue import describe
from gpuguard._diagnosis.runtime import find_cause
from gpuguard._machine.packages import installed_version

_hidden_because: list[Diagnosis] = []


def _import_failure() -> Exception | None:
    try:
        importlib.import_module("triton.language")
    except Exception as error:
        return error
    return None


def _diagnose(error: Exception) -> Diagnosis:
    code = "libtriton-load-failed" if messages.NAMES_LIBTRITON.is_in(error) else "triton-install-conflict"
    return find_cause(error, "compile") or describe(code, error=repr(error))


def hide_if_broken(patches: Patches) -> None:
    """Runs as Dynamo's import begins. Dynamo copes with a Triton that raises ImportError, and with no other."""
    error = _import_failure()
    if error is None or (isinstance(error, ImportError) and sys.modules.get("triton") is None):
        return
    if not policy.is_guarded("compile"):
        return
    _hidden_because[:] = [_diagnose(error)]
    fault = Fault(_hidden_because[0], "compile", "importing torch._dynamo", type(error))
    fault.record_fallback("hid Triton from this process; torch.compile runs GPU graphs eagerly", error)
    patches.set_module("triton", None)


def why_triton_is_missing(diagnosis: Diagnosis) -> Diagnosis:
    """Inductor also calls Triton missing when it does not load, or lacks a name that this torch expects."""
    from gpuguard._diagnosis.narrowing import with_exact_fix

    if _hidden_because:
        return _hidden_because[0]
    error = _import_failure()
    if error is None:
        version = sys.modules["triton"].__version__
        return with_exact_fix(describe("triton-version-mismatch", torch=installed_version("torch"), triton=version))
    is_absent = isinstance(error, ModuleNotFoundError) and sys.modules.get("triton") is None
    return diagnosis if is_absent and not messages.NAMES_TRITONS_EXTENSION.is_in(error) else _diagnose(error)
