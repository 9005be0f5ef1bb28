"""The packages that this process would import, and the diagnosis of one that does not fit its torch."""

from __future__ import annotations

import importlib.util
from pathlib import Path

from gpuguard._core.record import Diagnosis
from gpuguard._core.state import FailureCache
from gpuguard._machine.companion_files import PARTICULAR_ABOUT_TORCHAO
from gpuguard._machine.inventory import Distribution, canonical, distributions_in
from gpuguard._machine.native_code import TorchLibraries
from gpuguard._machine.torch_build import TorchBuild, read_build

from . import COMPANIONS
from .misfits import Misfit, find_rejected_torchao
from .packages import Package, read_package

_DISTRIBUTIONS = {"awq": "autoawq", "flashinfer": "flashinfer-python", "open_clip": "open-clip-torch"}

_sites: FailureCache[Path, dict[str, Distribution]] = FailureCache()
_torches: FailureCache[str, tuple[TorchBuild, TorchLibraries] | None] = FailureCache()


def rejection_of_torchao(asker: str) -> Misfit | None:
    if asker not in PARTICULAR_ABOUT_TORCHAO:
        return None
    library, torchao = installed_package(asker), installed_package("torchao")
    return find_rejected_torchao(library, torchao) if library and torchao else None


def diagnose(misfit: Misfit, error: str = "") -> Diagnosis:
    from gpuguard._diagnosis.changed_torch import changed_torch
    from gpuguard._diagnosis.checks.torch_cuda import read_torch_on_gpus
    from gpuguard._diagnosis.commands import this_shell

    from .advice import diagnose_misfit

    if changed := changed_torch():
        return changed
    torch = installed_torch()
    assert torch is not None  # or there would be no misfit
    if misfit.code == "nvcc-missing":
        from .nvcc_rules import diagnose_missing_nvcc

        return diagnose_missing_nvcc(misfit.package, torch, this_shell())
    return diagnose_misfit(misfit, read_torch_on_gpus(torch), error)


def installed_torch() -> TorchBuild | None:
    torch = _torch()
    return torch[0] if torch else None


def installed_package(name: str) -> Package | None:
    origin = origin_of(name)
    return read_at(name, origin) if origin else None


def _torch() -> tuple[TorchBuild, TorchLibraries] | None:
    if "torch" not in _torches:
        folder = Path(origin).parent if (origin := origin_of("torch")) else None
        build = read_build(folder) if folder else None
        _torches.remember("torch", (build, TorchLibraries(folder)) if build and folder else None)
    return _torches.get("torch")


def origin_of(name: str) -> str | None:
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # in sys.modules, without a spec
        return None
    return spec.origin if spec else None


def read_at(name: str, origin: str) -> Package | None:
    folder = Path(origin).parent if Path(origin).stem == "__init__" else None
    site = (folder or Path(origin)).parent
    if (torch := _torch()) is None:
        return None
    listing = _sites[site] if site in _sites else _sites.remember(site, distributions_in(site))
    distribution = listing.get(_DISTRIBUTIONS.get(name) or canonical(name))
    if distribution is None and name not in COMPANIONS:
        return None
    return read_package(distribution.name if distribution else name, folder, distribution, *torch)
