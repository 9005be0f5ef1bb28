"""Whether torch is there, loads, and has a card to run on."""

from collections.abc import Iterator

from gpuguard._core.fixes import Install, Step, Uninstall
from gpuguard._diagnosis.catalogue import describe
from gpuguard._diagnosis.checks.findings import Doctor, Finding, for_all
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._diagnosis.checks.torch_cuda import check_torch
from gpuguard._diagnosis.checks.torch_fixes import install_steps
from gpuguard._toolchain.windows_checks import check_vc_runtime


def check_torch_package(machine: MachineInfo) -> Iterator[Finding]:
    shell = machine.shell
    if machine.torch and not machine.torch_damage:
        return
    install: list[Step] = install_steps(machine.constraints, shell) if machine.gpus else [Install(("torch",))]
    if machine.torch:
        summary, found = (
            f"torch {machine.torch.version} has a native library that is missing or damaged.",
            machine.torch_damage,
        )
        fix = shell.fix(Uninstall(("torch",)), *install)
        yield Finding(describe("torch-dll-load-failed", summary=summary, fix=fix, library=found), for_all("fails"))
    elif machine.torch_folder:
        summary = "`import torch` finds a folder that holds no whole torch."
        fix = shell.fix("If that folder is your own, rename it. Otherwise delete it, and:", *install)
        yield Finding(
            describe("torch-missing", summary=summary, fix=fix, folder=machine.torch_folder), for_all("fails")
        )
    else:
        yield Finding(
            describe("torch-missing", summary="torch is not installed.", fix=shell.fix(*install)), for_all("fails")
        )


def check_gpus(machine: MachineInfo) -> Iterator[Finding]:
    if machine.torch is None:
        return
    diagnoses = check_torch(machine)
    cuda_starts = {each.code for each in diagnoses if each.severity == "error"} <= {"torch-lacks-gpu-arch"}
    for diagnosis in diagnoses:
        if diagnosis.severity != "error":
            yield Finding(diagnosis)
        elif machine.has_usable_gpu:  # nothing is borrowed, so the job fails on the one card and works on the other
            yield Finding(diagnosis, {"eager": "fails"})
        else:
            yield Finding(diagnosis, for_all("falls back" if cuda_starts else "fails"))
    if not diagnoses and not machine.gpus and machine.torch.cuda:
        summary = "No NVIDIA card or driver is found, so a job can use only the CPU."
        yield Finding(describe("driver-unavailable", summary=summary, severity="info"))


def _describe_torch(machine: MachineInfo) -> str:
    torch = machine.torch
    if torch is None:
        return "not installed"
    if torch.cuda is None:
        return f"{torch.version}, without CUDA"
    return f"{torch.version}, for {' '.join(map(str, torch.targets)) or 'unknown cards'}"


DOCTOR = Doctor(
    "eager",
    [check_torch_package, check_vc_runtime, check_gpus],
    ["eager_reduction"],
    facts=lambda machine: {"torch": _describe_torch(machine)},
)
