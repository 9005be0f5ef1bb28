"""Whether the packages around torch fit it, Triton and the toolkit."""

from collections.abc import Iterator
from dataclasses import replace

from gpuguard._compat.toolkits import Release
from gpuguard._core.fixes import SetVariable
from gpuguard._diagnosis.catalogue import describe
from gpuguard._diagnosis.checks import misfits
from gpuguard._diagnosis.checks.findings import Doctor, Finding, Outcome
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._diagnosis.checks.misfit_fixes import diagnose_misfit
from gpuguard._diagnosis.checks.nvcc import find_nvcc_faults
from gpuguard._packages import COMPANIONS, profile_of
from gpuguard._packages.profile import SITE

from .survey import Surroundings, read_surroundings

_REMOVED_IN_TRITON = {"triton.ops": Release(3, 2), "JITFunction.src": Release(3, 3)}
_NO_GRAPHS = 'chooses cudaMallocAsync, under which torch.compile(mode="reduce-overhead") cannot use CUDA graphs.'


def _surroundings(machine: MachineInfo) -> Surroundings:
    return machine.packages["companions"] or Surroundings()


def _finding(machine: MachineInfo, misfit: misfits.Misfit, outcome: Outcome) -> Finding:
    return Finding(diagnose_misfit(misfit, machine), {SITE: outcome})


def check_packages(machine: MachineInfo) -> Iterator[Finding]:
    packages = {
        name: each for name, each in _surroundings(machine).packages.items() if not profile_of(name).has_own_row
    }
    found = {name: misfits.find_misfit(package, machine.build) for name, package in packages.items()}
    needed = {package.needs for package in packages.values()}
    can_do_without = all(package.has_other_means for package in packages.values() if package.needs)
    without_needed: Outcome = "falls back" if can_do_without else "fails"
    for name, package in packages.items():
        if misfit := found[name]:
            yield _finding(machine, misfit, without_needed if name in needed else "falls back")
            continue
        if machine.has_usable_gpu and (
            lack := misfits.find_missing_kernels(package, machine.build, machine.usable_gpus)
        ):
            yield _finding(machine, lack, package.without_kernels)
        if package.needs and package.needs not in packages:
            yield _finding(machine, misfits.missing_need(package), without_needed)
        for rejection in filter(None, (misfits.find_rejection(library, package) for library in packages.values())):
            yield _finding(machine, rejection, "falls back")


def check_triton_apis(machine: MachineInfo) -> Iterator[Finding]:
    triton, newest_gpu = machine.triton.version, max((gpu.arch for gpu in machine.usable_gpus), default=0)
    for package in _surroundings(machine).packages.values():
        removed_in = _REMOVED_IN_TRITON.get(package.moved_triton_api)
        if triton and removed_in and newest_gpu >= package.first_triton_arch and Release.parse(triton) >= removed_in:
            yield _finding(machine, misfits.moved_api(package, triton), "repaired")


def check_nvcc(machine: MachineInfo) -> Iterator[Finding]:
    around, torch, gpus = _surroundings(machine), machine.torch, machine.usable_gpus
    if torch and gpus:
        is_certain = any(profile_of(each.name).needs_nvcc for each in around.builders)  # others may build on request
        for fault in find_nvcc_faults(around.builders, around.nvcc, around.toolkits, torch, gpus, machine.shell):
            if "toolkit" in fault.evidence:
                yield Finding(replace(fault, severity="warning"), {SITE: "repaired"})
            elif is_certain:
                yield Finding(fault, {SITE: "fails"})
            else:
                yield Finding(replace(fault, severity="warning"))


def check_allocator(machine: MachineInfo) -> Iterator[Finding]:
    for variable, value in _surroundings(machine).allocator_settings.items():
        if "cudaMallocAsync" in value and machine.has_usable_gpu:
            kept = ",".join(option for option in value.split(",") if "cudaMallocAsync" not in option)
            fix, summary = machine.shell.fix(SetVariable(variable, kept or None)), f"{variable} {_NO_GRAPHS}"
            fault = describe("cudagraphs-allocator-conflict", summary=summary, fix=fix, severity="warning")
            yield Finding(fault, {"torch.compile": "falls back"})


def _facts(machine: MachineInfo) -> dict[str, str]:
    around = _surroundings(machine)
    names = [name for name in COMPANIONS if name in around.packages and not profile_of(name).has_own_row]
    facts = {"companions": ", ".join(f"{name} {around.packages[name].version}" for name in names) or "none"}
    if around.nvcc and around.nvcc.cuda:
        facts["nvcc"] = f"CUDA {around.nvcc.cuda}, {around.nvcc.path}"
    return facts


DOCTOR = Doctor(
    SITE, [check_packages, check_triton_apis, check_nvcc, check_allocator], read=read_surroundings, facts=_facts
)
