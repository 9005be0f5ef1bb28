"""Whether xformers loads, and has attention kernels for the cards."""

from collections.abc import Iterator
from dataclasses import replace

from gpuguard._compat.attention import FIRST_FLASH
from gpuguard._compat.toolkits import Release
from gpuguard._diagnosis.catalogue import describe
from gpuguard._diagnosis.checks.attention_packages import why_it_does_not_load
from gpuguard._diagnosis.checks.findings import Doctor, Finding
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._machine.gpus import Gpu
from gpuguard._machine.packages import package_folder

from .builds import mslk_for
from .package import XformersPackage, read_xformers_package
from .rules import why_operator_unsupported


def _package(machine: MachineInfo) -> XformersPackage | None:
    package: XformersPackage | None = machine.packages["xformers"]
    return package


def check_xformers(machine: MachineInfo) -> Iterator[Finding]:
    xformers, torch = _package(machine), machine.torch
    if not (xformers and torch and torch.cuda and machine.usable_gpus):
        return
    name, built_for = f"xformers {xformers.version}", xformers.built_for_torch
    if xformers.lacks_mslk:
        summary = f"{name} keeps its attention in the mslk package, which is missing or an empty placeholder."
        fix = machine.shell.fix(mslk_for(f"cu{torch.cuda.major}{torch.cuda.minor}"))
        yield Finding(describe("xformers-dependency", summary=summary, fix=fix), {"xformers": "falls back"})
    elif built_for and not xformers.has_stable_abi and Release.parse(built_for) != Release.parse(torch.version):
        yield _unloadable(f"{name} was built for torch {built_for}, not {torch.version}.", machine)
    elif xformers.why_unloadable:
        yield _unloadable(f"The compiled part of {name} does not load: {xformers.why_unloadable}.", machine)
    else:
        for gpu in machine.usable_gpus:
            yield from _check_operators(machine, xformers, gpu)


def _unloadable(summary: str, machine: MachineInfo) -> Finding:
    fix = machine.shell.fix(*machine.cure("xformers"))
    return Finding(describe("extension-abi-mismatch", summary=summary, fix=fix), {"xformers": "falls back"})


def _read(machine: MachineInfo) -> XformersPackage | None:
    package, folder = read_xformers_package(), package_folder("xformers")
    if package is None or folder is None:
        return None
    return replace(package, why_unloadable=why_it_does_not_load(list(folder.glob("_C.*so")), "", machine))


def _check_operators(machine: MachineInfo, xformers: XformersPackage, gpu: Gpu) -> Iterator[Finding]:
    name, operators = f"xformers {xformers.version}", xformers.operators
    first_arch = {"fa3": 90, "flshatt": FIRST_FLASH}  # below these, xformers itself passes the operator over
    offered = [operator for operator in operators if gpu.arch >= first_arch.get(operator, 0)]
    reasons = {operator: why_operator_unsupported(operator, xformers.targets, gpu.arch) for operator in offered}
    if unsupported := next((operator for operator, reason in reasons.items() if reason), None):
        summary = f"{name} chooses the operator {unsupported}, which {reasons[unsupported]}."
        fix = machine.shell.fix(*machine.cure("xformers", is_outdated=True))
        fault = describe("attention-kernel-wrong-arch", summary=summary, fix=fix)
        yield Finding(fault, {"xformers": "falls back" if unsupported == "cutlass" else "repaired"})
    elif gpu.arch < FIRST_FLASH:
        summary = f"{name} has no bfloat16 attention for {gpu}; float16 and float32 work."
        fault = describe("dtype-unsupported-on-gpu", summary=summary, severity="warning")
        yield Finding(fault, {"xformers": "falls back"})


def _facts(machine: MachineInfo) -> dict[str, str]:
    package = _package(machine)
    return {"xformers": package.version if package else "not installed"}


DOCTOR = Doctor(
    "xformers",
    [check_xformers],
    ["xformers_attention"],
    read=_read,
    facts=_facts,
    is_absent=lambda machine, findings: _package(machine) is None,
    needs_gpu=True,
)
