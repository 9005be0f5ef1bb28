"""The diagnoses of an attention package that is absent, does not load, or does not fit the card."""

from collections.abc import Callable

import torch

from gpuguard._compat.attention_builds import Stack
from gpuguard._core import policy
from gpuguard._core.fixes import Step
from gpuguard._core.ladder import Fault, forced_fault
from gpuguard._core.record import Diagnosis

from .faults import describe
from .library import Inputs

Advice = Callable[[Stack], list[Step]]


def with_fitting_build(code: str, summary: str, advice: Advice, **evidence: str | None) -> Diagnosis:
    from gpuguard._diagnosis.checks.attention_packages import stack_of
    from gpuguard._diagnosis.checks.machine_info import MachineInfo

    machine = MachineInfo()
    return describe(code, summary, machine.shell.fix(*advice(stack_of(machine))), **evidence)


def announce(diagnosis: Diagnosis, site: str, where: str, how: str, error: Exception) -> Fault:
    """Say that a step which would have raised `error` goes on, or raise GuardError if the mode forbids that."""
    fault = Fault(diagnosis, site, where, type(error))
    (forced_fault(site, where) if policy.is_forced(site) else fault).record_fallback(how, error)
    return fault


def missing(title: str, distribution: str, advice: Advice) -> Diagnosis:
    """A framework also counts a package as missing when it is too old, or when there is no GPU."""
    from gpuguard._machine.packages import installed_version, package_folder

    version = installed_version(distribution) if package_folder(distribution.replace("-", "_")) else None
    if version and not torch.cuda.is_available():
        fix = "Run on an NVIDIA GPU, or ask for torch's own attention."
        return describe("attention-inputs-unsupported", f"{title} has no kernel for the CPU.", fix)
    summary = f"The program asks for {title}, which is " + (f"too old at {version}." if version else "not installed.")
    return with_fitting_build("attention-package-missing", summary, advice)


def import_fault(error: Exception, site: str) -> Diagnosis | None:
    """Why a module that needs Triton cannot be imported. A Triton that does not load may have been hidden."""
    from gpuguard._diagnosis.runtime import find_cause

    if (known := find_cause(error, site)) or not (isinstance(error, ImportError) and error.name == "triton"):
        return known
    return describe("triton-missing", "Triton cannot be imported.", error=str(error))


def unsupported_inputs(title: str, inputs: Inputs, what: str = "kernel") -> Diagnosis:
    summary = f"{title} has no {what} for {inputs.dtype} inputs with heads of {inputs.head_size} on this card."
    fix = f"Use float16 or bfloat16 and a head size that {title} supports, or call torch's own attention."
    return describe("attention-inputs-unsupported", summary, fix)
