"""GPUGUARD_PROVIDE=sageattention. torch is not imported until the program imports the package."""

import importlib
from types import ModuleType

from gpuguard._attention.supplied import Provider
from gpuguard._core.patches import Patches

from . import VERSION


def provide(patches: Patches) -> None:
    modules = {"sageattention": _fill_package, "sageattention.core": _fill_core}
    Provider(modules, {"sageattention": VERSION}).install(patches)
    Provider({"sageattn3": _fill_sage_3, "sageattn3.api": _fill_sage_3}, {"sageattn3": "1.0.0"}).install(patches)


def _fill_sage_3(module: ModuleType) -> None:
    from .guard import supplied_sage_3

    vars(module).update(supplied_sage_3())


def _fill_package(package: ModuleType) -> None:
    core = importlib.import_module("sageattention.core")
    vars(package).update({name: value for name, value in vars(core).items() if name.startswith("sageattn")})


def _fill_core(core: ModuleType) -> None:
    from .stand_ins import fill

    fill(core)
