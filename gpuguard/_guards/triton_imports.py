"""A Triton that cannot be imported, which would take Dynamo with it, and with Dynamo even torch.optim."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType

from .. import _policy
from .._diagnosis.catalogue import describe
from .._diagnosis.record import Diagnosis
from .._diagnosis.runtime import find_cause
from .._ladder import Fault
from .._machine.packages import installed_version
from .patches import Patches

_hidden_because: list[Diagnosis] = []


def _import_failure() -> Exception | None:
    try:
        importlib.import_module("triton.language")
    except Exception as error:
        return error
    return None


def _diagnose(error: Exception) -> Diagnosis:
    code = "libtriton-load-failed" if "libtriton" in str(error) else "triton-install-conflict"
    return find_cause(error, "compile") or describe(code, error=repr(error))


def hide_if_broken(_: ModuleType, patches: Patches) -> None:
    """Runs as Dynamo's import begins. Dynamo copes with a Triton that raises ImportError, and with no other."""
    error = _import_failure()
    if error is None or (isinstance(error, ImportError) and sys.modules.get("triton") is None):
        return
    if not _policy.is_guarded("compile"):
        return
    _hidden_because[:] = [_diagnose(error)]
    fault = Fault(_hidden_because[0], "compile", "importing torch._dynamo", type(error))
    fault.fall_back("hid Triton from this process; torch.compile runs GPU graphs eagerly", error)
    sys.modules["triton"] = None  # type: ignore[assignment]
    patches.on_undo(lambda: sys.modules.get("triton", True) is None and sys.modules.pop("triton"))


def why_triton_is_missing(diagnosis: Diagnosis) -> Diagnosis:
    """Inductor also calls Triton missing when it does not load, or lacks a name that this torch expects."""
    from .._diagnosis.exact_fixes import with_exact_fix

    if _hidden_because:
        return _hidden_because[0]
    error = _import_failure()
    if error is None:
        version = sys.modules["triton"].__version__
        return with_exact_fix(describe("triton-version-mismatch", torch=installed_version("torch"), triton=version))
    is_absent = isinstance(error, ModuleNotFoundError) and sys.modules.get("triton") is None
    return diagnosis if is_absent and "triton._C" not in str(error) else _diagnose(error)
