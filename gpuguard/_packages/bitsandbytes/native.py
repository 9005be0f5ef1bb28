"""The choice of bitsandbytes' native library: its own, a sibling that fits, or `in_torch`.

Everything reaches the kernels through `cextension.lib`, also those who pass by its torch operators, as unsloth does.
"""

import ctypes
import inspect
import sys
from dataclasses import replace
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch

from gpuguard._borrowing.state import borrowing
from gpuguard._compat.architectures import covers
from gpuguard._compat.toolkits import Release
from gpuguard._core import policy
from gpuguard._core.ladder import Fault, forced_fault
from gpuguard._core.patches import Patches
from gpuguard._machine.fatbins import read_targets

from . import SITE

_WHERE = "bitsandbytes' native library"


def patch(cextension: ModuleType, patches: Patches) -> None:
    """bitsandbytes has started CUDA by now, to ask for the cards."""
    if not (torch.version.cuda and torch.cuda.is_available() and hasattr(cextension, "lib")):
        return
    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    archs, cuda = {major * 10 + minor for major, minor in capabilities}, Release.parse(torch.version.cuda)
    loaded = vars(cextension.lib).get("_lib") if cextension.lib else None
    own = Path(loaded._name) if loaded and cextension.lib.compiled_with_cuda else None
    targets = read_targets(own) if own else ()
    lacking = sorted(arch for arch in archs if targets and not covers(targets, arch, cuda))
    if policy.is_forced(SITE):
        fault = forced_fault(SITE, _WHERE)
    elif own and not lacking:
        return
    else:
        fault = _fault(own, lacking)
    # Later releases declare the functions' arguments as they are imported, which a library that is loaded later misses.
    is_declared = hasattr(sys.modules.get("bitsandbytes.backends.cuda.ops"), "_setup_ctypes")
    may_repair = policy.allows("repair") and not (fault.is_forced or is_declared)
    if sibling := may_repair and _load_sibling(cextension, archs, cuda):
        _replace_everywhere(cextension.lib, sibling, patches)
        fault.record_repair(f"repaired by loading its {Path(sibling._lib._name).name}; its own kernels run")
    elif own and len(lacking) < len(archs) and not fault.is_forced:
        fault.warn("left it, since it serves another of the cards")
    else:
        from .in_torch import InTorch

        _replace_everywhere(cextension.lib, InTorch(fault, cextension), patches)


def _replace_everywhere(old: Any, new: Any, patches: Patches) -> None:
    """Modules that were imported before gpuguard hold the library, its functions, or tables of those."""
    loaded = getattr(old, "__dict__", {}).get("_lib")
    names = {id(function): name for name, function in vars(loaded).items() if callable(function)} if loaded else {}

    def renewed(value: Any) -> Any:
        if type(value) is tuple and value and all(map(callable, value)):
            return tuple(map(renewed, value))
        if type(value) is FunctionType and value.__name__ == "throw_on_call":  # its stand-in for a missing one
            return getattr(new, inspect.getclosurevars(value).nonlocals["name"])
        return getattr(new, names[id(value)]) if id(value) in names else value

    for name, module in list(sys.modules.items()):
        for key, value in list(vars(module).items()) if name.startswith((SITE, "unsloth")) and module else ():
            if key == "lib" and value is old:
                patches.set(module, key, new)
            elif key.startswith("str2optimizer"):
                patches.set(module, key, {rule: renewed(functions) for rule, functions in value.items()})
            elif key.startswith("c") and callable(value) and renewed(value) is not value:
                patches.set(module, key, renewed(value))


def _load_sibling(cextension: ModuleType, archs: set[int], cuda: Release) -> Any:
    from .files import libraries_in, siblings

    for library in siblings(libraries_in(Path(cextension.__file__ or "").parent), archs, cuda):
        try:
            return cextension.CudaBNBNativeLibrary(ctypes.CDLL(str(library)))
        except OSError:
            continue
    return None


def _fault(own: Path | None, lacking: list[int]) -> Fault:
    from gpuguard._diagnosis.checks import installed, misfits
    from gpuguard._machine.companions import Package
    from gpuguard._machine.gpus import name_gpu

    if own and borrowing.fault and not borrowing.fault.is_forced:  # it follows torch's CUDA, and so has torch's fault
        return Fault(borrowing.fault.diagnosis, SITE, _WHERE)
    package, build = installed.installed_package(SITE) or Package(SITE, ""), installed.installed_torch()
    if own:
        misfit = misfits.lack_of_arch(replace(package, targets=read_targets(own)), name_gpu(lacking[0]))
    else:
        summary = f"The CUDA library of bitsandbytes {package.version} does not load."
        unforeseen = misfits.Misfit("extension-abi-mismatch", package, summary, is_predicted=False)
        misfit = (build and misfits.find_missing_cuda_build(package, build)) or unforeseen
    return Fault(installed.diagnose(misfit), SITE, _WHERE)
