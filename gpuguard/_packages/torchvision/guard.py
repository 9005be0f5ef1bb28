"""A torchvision whose compiled part does not load keeps its Python parts, and gets its detection operators in torch."""

import sys
from pathlib import Path
from types import ModuleType

from gpuguard._core import policy
from gpuguard._core.imports import FailedImport
from gpuguard._core.ladder import Fault
from gpuguard._core.patches import Patches

from ..profile import SITE

_WITHOUT_LIBRARY = "torchvision goes on without its compiled part; its detection operators run in torch, more slowly"
_WITHOUT_CUDA = "torchvision goes on without its CUDA kernels"
_SUPPLIED = "_gpuguard_supplies_operators"


def supply_operators(extension: ModuleType, patches: Patches) -> None:
    """In `repair` and `strict` mode the import goes on to fail, and is explained as any companion's."""
    if extension._has_ops() or not (policy.is_guarded(SITE) and policy.allows("fallback")):
        return
    from . import operators

    fault = _fault("does not load beside this torch")
    if operators.define(fault, _WITHOUT_LIBRARY, patches):
        patches.add(extension, _SUPPLIED, True)
        for name, module in list(sys.modules.items()):
            if name.startswith("torchvision.") and "_assert_has_ops" in vars(module):
                patches.set(module, "_assert_has_ops", _has_ours)
        fault.record_fallback(_WITHOUT_LIBRARY)


def prefer_operator(roi_align: ModuleType, patches: Patches) -> None:
    """torchvision's own stand-in for roi_align needs torch.compile, and without it the whole image for each bin."""
    if _SUPPLIED in vars(sys.modules["torchvision.extension"]) and "_has_ops" in vars(roi_align):
        patches.set(roi_align, "_has_ops", _has_ours)


def _has_ours() -> bool:
    return True


def import_for_another_cuda(failure: FailedImport, patches: Patches) -> ModuleType | None:
    """The module's last line compares the CUDA releases. Its library has loaded by then, with its CPU kernels."""
    if "compiled with different CUDA" not in str(failure.error) or not (policy.allows("fallback") and failure.module):
        return None
    import torch

    from gpuguard._integrations.extensions.library import Extension
    from gpuguard._integrations.extensions.operators import serve_operators

    fault = _fault("was built for another CUDA than torch")
    library = next(path for path in map(Path, torch.ops.loaded_libraries) if path.match("torchvision/_C*"))
    serve_operators(Extension(library, "torchvision", fault.diagnosis.summary), patches)
    fault.record_fallback(_WITHOUT_CUDA)
    return failure.module


def _fault(what: str) -> Fault:
    from gpuguard._diagnosis.checks import installed
    from gpuguard._diagnosis.checks.misfits import Misfit, find_misfit
    from gpuguard._machine.companions import Package

    package, torch = (
        installed.installed_package("torchvision") or Package("torchvision", ""),
        installed.installed_torch(),
    )
    unforeseen = Misfit("extension-abi-mismatch", package, f"torchvision {package.version} {what}.", is_predicted=False)
    return Fault(installed.diagnose((torch and find_misfit(package, torch)) or unforeseen), SITE, "import torchvision")
