"""Whether the installed torch can use the cards."""

from collections.abc import Sequence
from dataclasses import replace

from gpuguard._compat.planner import choose_build
from gpuguard._compat.toolkits import Release
from gpuguard._core.fixes import Manual, Note, SetVariable, Step, one_of
from gpuguard._core.record import Diagnosis
from gpuguard._diagnosis.catalogue import describe
from gpuguard._machine.gpus import Gpu

from .machine_info import MachineInfo
from .torch_fixes import install_steps, under_another_python, update_driver


def confirmed_without_code(machine: MachineInfo, failing: Sequence[Gpu]) -> MachineInfo:
    """Once a kernel has failed on these cards: PTX that should have served them does not."""
    torch = machine.build
    targets = tuple(t for t in torch.targets if not any(t.runs_on(gpu.arch, torch.cuda) for gpu in failing))
    return machine.but(torch=replace(torch, targets=targets))


def check_torch(machine: MachineInfo) -> list[Diagnosis]:
    """The faults in the order that torch meets them. Without any sign of an NVIDIA card there are none."""
    if not machine.gpus:
        return [] if machine.build.other_gpu else _without_gpus(machine)
    failing = [gpu for gpu in machine.gpus if machine.mismatch_codes(gpu)]
    codes = {code for gpu in failing for code in machine.mismatch_codes(gpu)}
    if "cpu-only-torch" in codes:
        return [_cpu_build(machine)]
    found = [_old_driver(machine, machine.build.cuda)] if "driver-too-old" in codes and machine.build.cuda else []
    if lacking := [gpu for gpu in failing if "torch-lacks-gpu-arch" in machine.mismatch_codes(gpu)]:
        found.append(_lacks_code(machine, lacking))
    return found


def _names(gpus: Sequence[Gpu]) -> str:
    return " and ".join(dict.fromkeys(map(str, gpus)))


def _without_gpus(machine: MachineInfo) -> list[Diagnosis]:
    nvml = machine.nvml
    if nvml.gpus:
        summary = f"CUDA_VISIBLE_DEVICES hides {_names(nvml.gpus)} from this process."
        return [describe("device-not-visible", summary=summary, severity="warning")]
    return [describe(machine.driver_fault, NVML=nvml.problem)] if machine.driver_fault else []


def _cpu_build(machine: MachineInfo) -> Diagnosis:
    torch, driver = machine.build, machine.nvml.driver
    return describe(
        "cpu-only-torch",
        summary=f"torch {torch.version} is built without CUDA, so it cannot use {_names(machine.gpus)}.",
        fix=machine.shell.fix(*install_steps(machine.constraints, machine.shell)),
        severity="info" if torch.other_gpu else None,
        torch=torch.version,
        driver=driver and driver.version,
    )


def _old_driver(machine: MachineInfo, cuda: Release) -> Diagnosis:
    steps = install_steps(machine.constraints, machine.shell)
    if all(machine.mismatch_codes(gpu) == ["driver-too-old"] for gpu in machine.gpus):
        update = Manual(update_driver(cuda, machine.constraints, machine.shell))
        if choose_build(machine.constraints):
            steps = [one_of([update], [Note("Or keep it, and install a build that runs on it:"), *steps])]
        elif elsewhere := under_another_python(machine.constraints, machine.shell):
            why = Note("Or keep it, and change Python, since no build for this one runs on it.")
            steps = [one_of([update], [why, *elsewhere])]
        else:
            steps = [update]
    else:
        steps.insert(0, Note("A newer driver alone would not help: this torch also has no code for the card."))
    driver = machine.nvml.driver
    supported = f"driver {driver.version} supports only CUDA {driver.cuda}" if driver else "the driver is older"
    return describe(
        "driver-too-old",
        summary=f"torch {machine.build.version} is built for CUDA {cuda}, but {supported}.",
        fix=machine.shell.fix(*steps),
        torch=machine.build.version,
        driver=driver and driver.version,
        gpu=_names(machine.gpus),
    )


def _lacks_code(machine: MachineInfo, lacking: Sequence[Gpu]) -> Diagnosis:
    torch, driver = machine.build, machine.nvml.driver
    steps = install_steps(machine.constraints, machine.shell)
    if others := [gpu for gpu in machine.nvml.gpus if not machine.mismatch_codes(gpu)]:
        # By default CUDA counts the fastest card first, and nvidia-smi by bus.
        hide: list[Step] = [
            Note(f"To use only {_names(others)}:"),
            SetVariable("CUDA_DEVICE_ORDER", "PCI_BUS_ID"),
            SetVariable("CUDA_VISIBLE_DEVICES", ",".join(str(gpu.index) for gpu in others)),
        ]
        install = install_steps(replace(machine.constraints, archs=_one_build_for(machine, lacking)), machine.shell)
        steps = [one_of(hide, [Note(f"To use {_names(lacking)}:"), *install])]
    summary = f"torch {torch.version} has no code for {_names(lacking)}."
    may_work = all(map(machine.has_only_ptx_for, lacking))
    return describe(
        "torch-lacks-gpu-arch",
        summary=f"{summary} Whether its PTX serves instead is unknown." if may_work else summary,
        fix=machine.shell.fix(*steps),
        severity="warning" if may_work else None,
        torch=torch.version,
        architectures=" ".join(map(str, torch.targets)),
        driver=driver and driver.version,
    )


def _one_build_for(machine: MachineInfo, lacking: Sequence[Gpu]) -> tuple[int, ...]:
    """All the architectures in the machine where one build has them; otherwise those that now go without."""
    every = tuple(gpu.arch for gpu in machine.nvml.gpus)
    has_all = choose_build(replace(machine.constraints, archs=every, driver=None))
    return every if has_all else tuple(gpu.arch for gpu in lacking)
