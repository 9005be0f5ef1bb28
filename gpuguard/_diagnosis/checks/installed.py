"""The packages that this process would import, and the diagnosis of one that does not fit its torch."""

import sys
from dataclasses import replace
from pathlib import Path

from gpuguard._core.ladder import Fault
from gpuguard._core.record import Diagnosis
from gpuguard._core.state import BoundedCache
from gpuguard._machine.companions import Package, read_package
from gpuguard._machine.inventory import Distribution, canonical, distributions_in
from gpuguard._machine.native_code import TorchLibraries
from gpuguard._machine.packages import module_file
from gpuguard._machine.torch_build import TorchBuild, read_build
from gpuguard._packages import COMPANIONS, profile_of
from gpuguard._packages.profile import SITE

from .misfits import Misfit, find_rejection, moved_api

_sites: BoundedCache[Path, dict[str, Distribution]] = BoundedCache()
_torches: BoundedCache[str, tuple[TorchBuild, TorchLibraries] | None] = BoundedCache()
_moved_apis: BoundedCache[str, Fault] = BoundedCache()


def rejection(name: str, asker: str) -> Misfit | None:
    library = installed_package(asker) if "files" in profile_of(asker).parts else None
    package = installed_package(name) if library and name in library.accepts else None
    return find_rejection(library, package) if library and package else None


def moved_api_fault(name: str, api: str, replaces: type[Exception]) -> Fault:
    if name not in _moved_apis:
        package = replace(installed_package(name) or Package(name, ""), moved_triton_api=api)
        diagnosis = diagnose(moved_api(package, sys.modules["triton"].__version__))
        _moved_apis.remember(name, Fault(diagnosis, SITE, f"import {name}", replaces))
    return _moved_apis[name]


def diagnose(misfit: Misfit, error: str = "") -> Diagnosis:
    from gpuguard._diagnosis.changed_torch import changed_torch

    from .machine_info import MachineInfo
    from .misfit_fixes import diagnose_misfit
    from .nvcc import diagnose_missing_nvcc

    if changed := changed_torch():
        return changed
    machine = MachineInfo(torch=installed_torch())
    if misfit.code == "nvcc-missing":
        return diagnose_missing_nvcc(misfit.package, machine.build, machine.shell)
    return diagnose_misfit(misfit, machine, error)


def installed_torch() -> TorchBuild | None:
    torch = _torch()
    return torch[0] if torch else None


def installed_package(name: str) -> Package | None:
    origin = module_file(name)
    return read_at(name, origin) if origin else None


def _torch() -> tuple[TorchBuild, TorchLibraries] | None:
    if "torch" not in _torches:
        folder = origin.parent if (origin := module_file("torch")) else None
        build = read_build(folder) if folder else None
        _torches.remember("torch", (build, TorchLibraries(folder)) if build and folder else None)
    return _torches.get("torch")


def read_at(name: str, origin: Path) -> Package | None:
    folder = origin.parent if origin.stem == "__init__" else None
    site = (folder or origin).parent
    if (torch := _torch()) is None:
        return None
    listing = _sites[site] if site in _sites else _sites.remember(site, distributions_in(site))
    distribution = listing.get(canonical(profile_of(name).name))
    if distribution is None and name not in COMPANIONS:
        return None
    return read_package(distribution.name if distribution else name, folder, distribution, *torch)
