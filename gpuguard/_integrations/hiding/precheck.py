"""Whether a package that is looked for would fail to import. Its files raise the suspicion, and a trial settles it."""

import sys
from collections.abc import Iterator
from pathlib import Path

from gpuguard._core import policy
from gpuguard._core.ladder import Fault
from gpuguard._core.record import Diagnosis
from gpuguard._core.state import BoundedCache, delaying_forks
from gpuguard._diagnosis.checks.installed import diagnose, installed_package, installed_torch, read_at, rejection
from gpuguard._diagnosis.checks.misfits import Misfit, find_misfit, find_missing_cuda_build
from gpuguard._machine.companions import Package
from gpuguard._machine.packages import module_file
from gpuguard._machine.torch_build import TorchBuild
from gpuguard._packages import COMPANIONS
from gpuguard._packages.profile import SITE

from .memory import EVERYONE, broken

_checked: BoundedCache[str, bool] = BoundedCache(limit=4096)


def predict_failure(name: str, origin: Path) -> Fault | None:
    """Each package is checked once, and each that fails is remembered in `broken`."""
    if name not in _checked:
        with delaying_forks():
            if diagnosis := _check(name, origin):
                broken.remember((name, EVERYONE), Fault(diagnosis, SITE, f"a look-up of {name}", ImportError))
        _checked.remember(name, True)
    return broken.get((name, EVERYONE))


def _check(name: str, origin: Path) -> Diagnosis | None:
    torch = installed_torch()
    package = None if torch is None else read_at(name, origin)
    if torch is None or package is None:
        return None
    misfit = suspect(package, torch)
    inherited = None if misfit or name in COMPANIONS else _broken_requirement(package)
    if not misfit and not inherited:
        return None
    from .trial import try_import

    error = try_import(name, origin, misfit.summary if misfit else str(inherited and inherited.summary))
    if not error:
        return None
    return diagnose(misfit, error) if misfit else inherited


def suspect(package: Package, torch: TorchBuild) -> Misfit | None:
    if misfit := find_misfit(package, torch):
        return misfit
    if package.import_needs == "kernels":
        return find_missing_cuda_build(package, torch)
    if package.import_needs == "nvcc" and torch.cuda:
        from gpuguard._machine.gpus import visible_gpus
        from gpuguard._machine.nvcc import find_nvcc

        nvcc = find_nvcc()
        if not (nvcc and nvcc[0].exists()) and visible_gpus():
            return Misfit("nvcc-missing", package, f"{package.name} {package.version} needs nvcc, and finds none.")
    return None


def _broken_requirement(package: Package) -> Diagnosis | None:
    """A package fails along with a companion that it requires."""
    for name in COMPANIONS:
        origin = module_file(name) if name in package.requirements and name not in sys.modules else None
        if origin and (fault := predict_failure(name, origin)):
            return fault.diagnosis
    return None


def rejected_by(library: str) -> Iterator[tuple[str, Fault]]:
    """Without a package that is hidden from everyone."""
    for name in package.accepts if (package := installed_package(library)) else ():
        misfit = rejection(name, library)
        origin = module_file(name) if misfit and name not in sys.modules and policy.allows("fallback") else None
        if misfit and not (origin and predict_failure(name, origin)):
            yield name, Fault(diagnose(misfit), SITE, f"import {library}", ImportError)
