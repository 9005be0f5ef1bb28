"""Whether the packages and CUDA libraries around torch fit it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpuguard._compat.toolkits import Release
from gpuguard._core.fixes import Install, Manual, SetVariable, Step
from gpuguard._diagnosis.catalogue import describe
from gpuguard._diagnosis.checks.findings import Doctor, Finding, Outcome, for_all
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._diagnosis.commands import Advice
from gpuguard._machine.inventory import name_in
from gpuguard._machine.torch_needs import cuda_pins

from . import COMPANIONS, misfits
from .advice import diagnose_misfit, diagnose_shadowed, diagnose_unfound
from .library_path import check_driver_library, check_other_versions
from .nvcc_rules import find_nvcc_faults
from .survey import ALWAYS_BUILD, Surroundings, read_surroundings

FEATURE = "companions"
_REMOVED_IN_TRITON = {"triton.ops": Release(3, 2), "JITFunction.src": Release(3, 3)}
_FIRST_XFORMERS_TRITON_ARCH = 80  # on older cards xformers leaves its Triton kernels alone
_WHEELS = {
    r"cublas\S*[._]11\b": "nvidia-cublas-cu11==11.11.3.6",
    r"cublas\S*[._]12\b": "nvidia-cublas-cu12==12.8.4.1",
    r"cudnn\S*[._]8\b": "nvidia-cudnn-cu12==8.9.7.29",
    r"cudnn\S*[._]9\b": "nvidia-cudnn-cu12==9.10.2.21",
}


def _surroundings(machine: MachineInfo) -> Surroundings:
    surroundings: Surroundings | None = machine.packages["companions"]
    return surroundings or Surroundings()


def _finding(machine: MachineInfo, misfit: misfits.Misfit, outcome: Outcome) -> Finding:
    assert machine.torch_on_gpus is not None
    return Finding(diagnose_misfit(misfit, machine.torch_on_gpus), {FEATURE: outcome})


def check_packages(machine: MachineInfo) -> Iterator[Finding]:
    packages, torch = _surroundings(machine).packages, machine.torch
    if torch is None:
        return
    found = {name: misfits.find_misfit(package, torch) for name, package in packages.items() if name != "xformers"}
    needs_torchcodec = "torchaudio" in packages and packages["torchaudio"].uses_torchcodec
    for name, misfit in found.items():
        if misfit:
            yield _finding(machine, misfit, "fails" if name == "torchcodec" and needs_torchcodec else "falls back")
        elif machine.has_usable_gpu and (
            lack := misfits.find_missing_kernels(packages[name], torch, machine.usable_gpus)
        ):
            yield _finding(machine, lack, "fails")
    if needs_torchcodec and "torchcodec" not in packages and not found["torchaudio"]:
        yield _finding(machine, misfits.find_missing_torchcodec(packages["torchaudio"]), "fails")
    if "torchao" in packages and not found["torchao"]:
        for library in packages.values():
            if rejection := misfits.find_rejected_torchao(library, packages["torchao"]):
                yield _finding(machine, rejection, "falls back")


def check_triton_apis(machine: MachineInfo) -> Iterator[Finding]:
    triton = machine.triton.version
    for package in _surroundings(machine).packages.values():
        removed_in = _REMOVED_IN_TRITON.get(package.moved_triton_api)
        is_used = package.name != "xformers" or any(g.arch >= _FIRST_XFORMERS_TRITON_ARCH for g in machine.usable_gpus)
        if triton and removed_in and is_used and Release.parse(triton) >= removed_in:
            yield _finding(machine, misfits.moved_api(package, triton), "repaired")


def check_cuda_libraries(machine: MachineInfo) -> Iterator[Finding]:
    surroundings, path = _surroundings(machine), [folder.entry for folder in machine.libraries.path]
    if surroundings.shadowed:
        yield Finding(diagnose_shadowed(surroundings.shadowed, path, machine.shell), {FEATURE: "repaired"})
    else:
        yield from check_other_versions(machine)
    for user, libraries in surroundings.unfound.items():  # a warning, since importing torch first may load them
        fault = replace(diagnose_unfound(libraries, user, path, machine.shell), severity="warning")
        yield Finding(fault, {FEATURE: "repaired"})
    if absent := surroundings.absent_libraries:
        summary = f"CTranslate2, the engine of faster-whisper, needs {absent[0]} on the card, and it is not installed."
        fix = machine.shell.fix(*_supply_ctranslate2(absent, surroundings.torchs_cudnn, machine))
        yield Finding(describe("cuda-library-conflict", summary=summary, fix=fix), {FEATURE: "fails"})


def _supply_ctranslate2(absent: Sequence[str], torchs_cudnn: int | None, machine: MachineInfo) -> list[Step]:
    """There is one cuDNN wheel, and torch chooses its release. So the engine is brought to that."""
    names = " ".join(absent)
    steps: list[Step] = []
    has_cudnn_8 = torchs_cudnn == 8 and machine.has_usable_gpu  # any torch that replaces this one brings 9
    if re.search(r"cudnn\w*(_|\.so\.)8\b", names) and not has_cudnn_8:
        steps = [Install(("ctranslate2>=4.5.0,<5",), no_deps=True)]
        names = re.sub(r"\S*(cublas\S*11|cudnn)\S*", "", names) + " cudnn_9" * (torchs_cudnn is None)
    elif "cudnn" in names and torchs_cudnn == 8:
        steps = [Install(("ctranslate2==4.4.0",), no_deps=True)] if has_cudnn_8 else machine.cure("torch")
        names = re.sub(r"\S*cudnn\S*", "", names)
    pins = cuda_pins()
    wheels = tuple(pins.get(name_in(wheel), wheel) for pattern, wheel in _WHEELS.items() if re.search(pattern, names))
    return [*steps, *([Install(wheels, no_deps=True)] if wheels else [])]


def check_torchs_libraries(machine: MachineInfo) -> Iterator[Finding]:
    if not (machine.torch and (unloadable := _surroundings(machine).unloadable)):
        return
    first, wheels = unloadable[0], tuple(dict.fromkeys(each.requirement or "" for each in unloadable))
    summary = f"torch {machine.torch.version} cannot be imported: it needs {first.library}, which {first.why}."
    steps: Advice = [Install(wheels, no_deps=True, reinstall=True)]
    if not all(wheels):  # conda's torch, or the user's own build
        steps = [f"Install the CUDA {machine.torch.cuda} libraries that it was built with, from where it came."]
    libraries = " ".join(each.library for each in unloadable)
    fault = describe("cuda-library-conflict", summary=summary, fix=machine.shell.fix(*steps), libraries=libraries)
    yield Finding(fault, for_all("fails"))


def check_nvcc(machine: MachineInfo) -> Iterator[Finding]:
    around, torch, gpus = _surroundings(machine), machine.torch, machine.usable_gpus
    if torch and gpus:
        is_certain = any(
            builder.name in ALWAYS_BUILD for builder in around.builders
        )  # others may build only on request
        for fault in find_nvcc_faults(around.builders, around.nvcc, around.toolkits, torch, gpus, machine.shell):
            yield Finding(fault, {FEATURE: "fails"}) if is_certain else Finding(replace(fault, severity="warning"))


def check_allocator(machine: MachineInfo) -> Iterator[Finding]:
    around, code = _surroundings(machine), "cudagraphs-allocator-conflict"
    effect = 'cudaMallocAsync, under which torch.compile(mode="reduce-overhead") cannot use CUDA graphs'
    if not machine.has_usable_gpu:
        return
    for variable, value in around.allocator_settings.items():
        if "cudaMallocAsync" in value:
            kept = ",".join(option for option in value.split(",") if "cudaMallocAsync" not in option)
            fix = machine.shell.fix(SetVariable(variable, kept or None))
            fault = describe(code, summary=f"{variable} chooses {effect}.", fix=fix, severity="warning")
            yield Finding(fault, {"torch.compile": "falls back"})
            return
    if around.has_comfyui:
        fix = machine.shell.fix(Manual("For CUDA graphs, start ComfyUI with --disable-cuda-malloc."))
        yield Finding(describe(code, summary=f"ComfyUI by default chooses {effect}.", fix=fix, severity="info"))


def _facts(machine: MachineInfo) -> dict[str, str]:
    around = _surroundings(machine)
    names = [name for name in COMPANIONS if name in around.packages and name != "xformers"]
    facts = {"companions": ", ".join(f"{name} {around.packages[name].version}" for name in names) or "none"}
    if around.nvcc and around.nvcc.cuda:
        facts["nvcc"] = f"CUDA {around.nvcc.cuda}, {around.nvcc.path}"
    return facts


DOCTOR = Doctor(
    FEATURE,
    [
        check_torchs_libraries,
        check_driver_library,
        check_cuda_libraries,
        check_packages,
        check_triton_apis,
        check_nvcc,
        check_allocator,
    ],
    read=read_surroundings,
    facts=_facts,
)
