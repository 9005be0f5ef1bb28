"""The guard on SageAttention's entry points. A call falls back as a whole, and never kernel by kernel."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from gpuguard._attention import package_faults
from gpuguard._attention.function_guard import guard, guard_functions
from gpuguard._attention.supplied import is_supplied, new_module
from gpuguard._core import policy
from gpuguard._core.imports import FailedImport
from gpuguard._core.patches import Patches
from gpuguard._core.record import Diagnosis
from gpuguard._packages.diffusers.backends import serve

from . import stand_ins
from .library import Sage
from .rules import sage_steps

_SITE, _CORE = "sageattention", "sageattention.core"
_WHY_UNLOADED = "_gpuguard_why_unloaded"  # on a package whose import was rescued
_DIFFUSERS_BACKENDS = (
    *("sage", "sage_varlen", "_sage_qk_int8_pv_fp16_triton", "_sage_qk_int8_pv_fp16_cuda"),
    *("_sage_qk_int8_pv_fp8_cuda", "_sage_qk_int8_pv_fp8_cuda_sm90"),
)


def patch(package: ModuleType, patches: Patches) -> None:
    library, core = Sage(package), sys.modules.get(_CORE)
    library.unusable = stand_ins.why_missing if is_supplied(package) else vars(package).get(_WHY_UNLOADED)
    # Sage 2's `sageattn` calls the others through its module. They stay bare there, so that no call passes two guards.
    inner = getattr(getattr(vars(package).get("sageattn"), "__code__", None), "co_names", ())
    guard_functions(library, package, patches, spared=core)
    for name in library.functions:
        if core and name in vars(core) and name not in inner:
            patches.set(core, name, vars(package)[name])
    if library.is_sage_1 and _SITE in policy.settings.provided:
        for name, function in _guarded(stand_ins.lacking_from(package), stand_ins.why_missing).items():
            for module in filter(None, (package, core)):
                patches.add(module, name, function)


@functools.cache
def supplied_sage_3() -> dict[str, Callable[..., Any]]:
    return _guarded(stand_ins.sage_3(), stand_ins.why_sage_3_is_missing)


def _guarded(functions: dict[str, Callable[..., Any]], why: Callable[[], Diagnosis]) -> dict[str, Callable[..., Any]]:
    """Functions of a package that is not there, on the fallback."""
    module = new_module(_SITE)
    stand_ins.fill(module)
    library = Sage(module)
    library.unusable = why
    return {name: guard(library, name, function, None) for name, function in functions.items()}


def import_without_kernels(failure: FailedImport, patches: Patches) -> ModuleType | None:
    """Sage needs Triton to be imported, and Sage 2 its compiled modules too. Its API is only these functions."""
    from gpuguard._machine.packages import installed_version

    package = failure.module
    diagnosis = _diagnose_import(failure.error) if policy.is_guarded(_SITE) else None
    if package is None or diagnosis is None:
        return None
    how = "SageAttention is imported without its kernels, and runs on torch's own attention"
    package_faults.announce(diagnosis, _SITE, "import sageattention", how, failure.error)
    core, is_sage_1 = new_module(_CORE), (installed_version("sageattention") or "").startswith("1.")
    for module in (package, core):
        stand_ins.fill(module, lambda: diagnosis, is_sage_1=is_sage_1)
    sys.modules[_CORE] = core
    vars(package).update({"core": core, _WHY_UNLOADED: lambda: diagnosis})
    return package


def _diagnose_import(error: Exception) -> Diagnosis | None:
    known = package_faults.import_fault(error, _SITE)
    if known and known.code not in ("extension-abi-mismatch", "attention-package-missing"):
        return known
    if known or (isinstance(error, ImportError) and (error.path or (error.name or "").startswith(_SITE))):
        summary = "The compiled part of the installed SageAttention is missing, or does not load."
        return package_faults.with_fitting_build("extension-abi-mismatch", summary, sage_steps, error=str(error))
    return None


def patch_diffusers(dispatch: ModuleType, patches: Patches) -> None:
    module = new_module(_SITE)
    stand_ins.fill(module)
    library = Sage(module)
    library.unusable = stand_ins.why_missing
    functions = {name: guard(library, name, getattr(module, name), None) for name in library.functions}
    serve(dispatch, patches, library, functions, _DIFFUSERS_BACKENDS)
