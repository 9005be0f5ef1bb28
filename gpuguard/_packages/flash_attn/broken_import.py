"""Importing a FlashAttention whose compiled module does not load. Its Python half is then whole, and guarded."""

from __future__ import annotations

import importlib.util
import sys
from types import ModuleType
from typing import Any, NoReturn

from gpuguard._attention import package_faults
from gpuguard._attention.supplied import importable, new_module
from gpuguard._core import policy
from gpuguard._core.imports import FailedImport
from gpuguard._core.ladder import Fault
from gpuguard._core.patches import Patches

from . import FLASH_2, KERNELS_2, KERNELS_3
from .hiding import is_a_direct_caller_importing, without_kernels
from .rules import flash_3_steps, flash_attn_steps

_SITE = "flash_attn"


def import_without_kernels(failure: FailedImport, patches: Patches) -> ModuleType | None:
    """The interface loads its kernels before it defines anything. If it runs without them, they were the cause."""
    error, is_flash_2 = failure.error, failure.name == FLASH_2
    if not policy.is_guarded(_SITE) or is_a_direct_caller_importing():
        return None
    kernels = {name: new_module(name) for name in (KERNELS_2 if is_flash_2 else KERNELS_3) if name not in sys.modules}
    if "flash_attn_3._C" in kernels and not importlib.util.find_spec("flash_attn_3"):
        kernels["flash_attn_3"] = new_module("flash_attn_3", is_package=True)
    with importable(kernels):  # only meanwhile: a program that imports the kernels itself must learn the truth
        interface = failure.run_again()
    if interface is None or "FlashAttnFunc" not in vars(interface):
        return None
    title, advice = ("flash-attn", flash_attn_steps) if is_flash_2 else ("FlashAttention 3", flash_3_steps)
    what = "has no compiled module for this Python" if isinstance(error, ModuleNotFoundError) else "does not load"
    summary = f"The installed {title} {what}."
    diagnosis = package_faults.with_fitting_build("extension-abi-mismatch", summary, advice, error=str(error))
    how = f"{title} is imported without its kernels, and its attention runs on torch's own"
    fault = package_faults.announce(diagnosis, _SITE, f"import {failure.name}", how, error)
    for module in kernels.values():
        vars(module)["__getattr__"] = _refusing(fault, str(error))
    without_kernels[failure.name] = diagnosis
    return interface


def _refusing(fault: Fault, message: str) -> Any:
    """A module's `__getattr__`. The guard takes the public functions' calls, so only private ones come this far."""

    def kernel(*args: Any, **kwargs: Any) -> NoReturn:
        error = ImportError(message)
        if policy.is_guarded(_SITE):
            fault.give_up(error, "only the public functions have a fallback")
        raise error

    def find(name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return kernel

    return find


def import_without_triton(failure: FailedImport, patches: Patches) -> ModuleType | None:
    """The rotary helpers need one Triton kernel, and on Windows there is often no Triton."""
    from .rotary import apply_rotary

    diagnosis = package_faults.import_fault(failure.error, _SITE) if policy.is_guarded(_SITE) else None
    if diagnosis is None or failure.module is None:
        return None
    how = "flash-attn's rotary embedding runs as torch ops"
    package_faults.announce(diagnosis, _SITE, f"import {failure.name}", how, failure.error)
    vars(failure.module)["apply_rotary"] = apply_rotary
    return failure.module
