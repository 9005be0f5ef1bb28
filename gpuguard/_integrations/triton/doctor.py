"""Whether the one right Triton is installed, and can compile for the cards."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpuguard._compat.toolkits import Release
from gpuguard._core.fixes import Install, Note, SetVariable, one_of, steps_of
from gpuguard._core.record import Diagnosis
from gpuguard._diagnosis.catalogue import describe
from gpuguard._diagnosis.checks.findings import WITHOUT_TRITON, Doctor, Finding, for_kernels
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._diagnosis.checks.routes import choose_route
from gpuguard._diagnosis.checks.toolchain_faults import check_toolchain
from gpuguard._diagnosis.checks.triton_fixes import (
    FIRST_INDUCTOR_ARCH,
    install_triton,
    is_mismatched,
    newer_triton,
    reinstall_triton,
    wanted_release,
)
from gpuguard._machine.ptxas import Ptxas, other_assemblers
from gpuguard._toolchain import windows_checks


class PtxasStatus(NamedTuple):
    """How Triton's kernels reach one kind of card."""

    ptxas: Ptxas | None
    variable: str  # the one that this Triton reads for its ptxas
    fault: Diagnosis | None = None
    is_repairable: bool = False


def _read(machine: MachineInfo) -> list[PtxasStatus]:
    statuses = []
    for chain in machine.toolchains:
        fault = check_toolchain(chain)
        is_repairable = fault is not None and choose_route(chain, other_assemblers()) is not None
        statuses.append(PtxasStatus(chain.ptxas, chain.triton.ptxas_variable, fault, is_repairable))
    return statuses


def _statuses(machine: MachineInfo) -> Sequence[PtxasStatus]:
    return machine.packages["triton"] or ()


def check_triton_package(machine: MachineInfo) -> Iterator[Finding]:
    triton = machine.triton
    installed = ", ".join(f"{name} {version}" for name, version in triton.distributions.items())
    reinstall = machine.shell.fix(*reinstall_triton(machine))
    if triton.impostor or (triton.distributions and not triton.version):
        summary = "`import triton` finds no whole Triton."
        fix = (
            machine.shell.fix("If that is a file or a folder of your own, rename it. Otherwise:", *reinstall.steps)
            if triton.impostor
            else reinstall
        )
        fault = describe("triton-install-conflict", summary=summary, fix=fix, path=triton.impostor, installed=installed)
        yield Finding(fault, WITHOUT_TRITON)
    elif len(triton.distributions) > 1:
        summary = f"Several Tritons are installed, and they overwrite each other's files: {installed}."
        if "triton-windows" in triton.distributions:
            yield Finding(describe("triton-install-conflict", summary=summary, fix=reinstall), WITHOUT_TRITON)
        else:  # a nightly torch beside a library that asks for triton, which often works
            yield Finding(describe("triton-install-conflict", summary=summary, fix=reinstall, severity="warning"))
    elif triton.damaged_library:
        summary = "Triton's native library is missing or damaged."
        fault = describe("libtriton-load-failed", summary=summary, fix=reinstall, library=triton.damaged_library)
        yield Finding(fault, WITHOUT_TRITON)
    elif triton.lacks_setuptools:
        summary = f"Triton {triton.version} cannot be imported without setuptools, which is not installed."
        fault = describe("triton-missing", summary=summary, fix=machine.shell.fix(Install(("setuptools",))))
        yield Finding(fault, WITHOUT_TRITON)
    elif not triton.version and machine.has_usable_gpu and _inductor_takes_a_gpu(machine):
        yield Finding(_describe_missing(machine), WITHOUT_TRITON)


def _describe_missing(machine: MachineInfo) -> Diagnosis:
    if not machine.has_vendors_torch:
        return describe("triton-missing", fix=machine.shell.fix(*install_triton(machine)))
    fix = "For torch.compile and Triton kernels, install the Triton that the supplier of this torch provides."
    return describe("triton-missing", fix=fix, severity="warning")


def _inductor_takes_a_gpu(machine: MachineInfo) -> bool:
    return any(gpu.arch >= FIRST_INDUCTOR_ARCH for gpu in machine.gpus)


def check_triton_release(machine: MachineInfo) -> Iterator[Finding]:
    version, wanted = machine.triton.version, wanted_release(machine)
    if not (machine.gpus and machine.torch and version and wanted and is_mismatched(machine)):
        return
    if machine.has_vendors_torch:
        return
    # Inductor keeps its support for older Tritons, but cannot know what a newer one has removed.
    is_newer = Release.parse(version) > wanted
    fault = describe(
        "triton-version-mismatch",
        summary=f"torch {machine.torch.version} goes with Triton {wanted}, but {version} is installed.",
        fix=machine.shell.fix(*install_triton(machine)),
        severity=None if is_newer else "warning",
    )
    yield Finding(fault, {"torch.compile": "falls back"} if is_newer else {})


def check_ptxas(machine: MachineInfo) -> Iterator[Finding]:
    for status in _statuses(machine):
        if status.fault:
            fault = _with_exact_fix(status.fault, status, machine)
            yield Finding(fault, for_kernels("repaired" if status.is_repairable else "falls back"))


def _with_exact_fix(fault: Diagnosis, status: PtxasStatus, machine: MachineInfo) -> Diagnosis:
    if fault.code == "triton-too-old-for-gpu":
        return replace(fault, fix=machine.shell.fix(*steps)) if (steps := newer_triton(machine)) else fault
    toolkit, ptxas = machine.libraries.cuda_path, status.ptxas
    is_named = status.variable in machine.libraries.ptxas_variables
    if machine.host.windows and toolkit and ptxas and ptxas.path.is_relative_to(toolkit) and not is_named:
        why = Note("That ptxas comes from CUDA_PATH. A newer triton-windows brings its own, and takes that first:")
        fix = machine.shell.fix(one_of([why, *install_triton(machine, upgrade=True)], steps_of(fault.fix)))
        return replace(fault, evidence={**fault.evidence, "CUDA_PATH": str(toolkit)}, fix=fix)
    return fault


def check_ptxas_variable(machine: MachineInfo) -> Iterator[Finding]:
    """triton-windows has read two names in turn, and each release ignores the other."""
    variables = machine.libraries.ptxas_variables
    for read in dict.fromkeys(status.variable for status in _statuses(machine)):
        other = read.replace(".EXE", "") if ".EXE" in read else read.replace("_PATH", ".EXE_PATH")
        if other in variables and variables[other] != variables.get(read):
            summary = f"{other} is set, but Triton {machine.triton.version} reads {read}."
            fix = machine.shell.fix(SetVariable(read, variables[other]))
            evidence = {other: variables[other]}
            yield Finding(describe("ptxas-variable-ignored", summary=summary, fix=fix, severity=None, **evidence))


def _facts(machine: MachineInfo) -> dict[str, str]:
    statuses = _statuses(machine)
    assemblers = {f"CUDA {each.ptxas.cuda}, {each.ptxas.path}": None for each in statuses if each.ptxas}
    others = ", ".join(name for name in machine.triton.distributions if name != "triton")
    return {
        "Triton": (machine.triton.version or "not installed") + (f" ({others})" if others else ""),
        "ptxas": "; ".join(assemblers) or ("none that works" if statuses else "not checked"),
    }


def _is_absent(machine: MachineInfo, findings: Sequence[Finding]) -> bool:
    is_at_fault = any("triton" in finding.diagnosis.code and finding.outcome_for("triton") for finding in findings)
    return not machine.triton.version and not is_at_fault


DOCTOR = Doctor(
    "triton",
    [
        check_triton_package,
        check_ptxas,
        check_triton_release,
        check_ptxas_variable,
        windows_checks.check_cuda_path,
        windows_checks.check_long_paths,
    ],
    ["triton_reduction", "triton_dot"],
    read=_read,
    facts=_facts,
    is_absent=_is_absent,
    needs_gpu=True,
)
