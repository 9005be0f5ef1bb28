"""Whether the installed torch can use the cards."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpuguard._compat.architectures import covers
from gpuguard._compat.builds import MismatchCode, mismatch_codes
from gpuguard._compat.install import InstallConstraints, Request
from gpuguard._compat.planner import choose_build
from gpuguard._compat.toolkits import Release
from gpuguard._core.fixes import Manual, Note, SetVariable, Step, one_of
from gpuguard._core.record import Diagnosis
from gpuguard._diagnosis.catalogue import describe
from gpuguard._diagnosis.commands import Shell, this_shell
from gpuguard._machine.constraints import read_constraints
from gpuguard._machine.driver import driver_fault
from gpuguard._machine.gpus import Gpu, NvmlInfo, read_nvml, visible_gpus
from gpuguard._machine.torch_build import TorchBuild

from .torch_fixes import install_steps, planned, under_another_python, update_driver


@dataclass(frozen=True)
class TorchOnGpus:
    torch: TorchBuild
    nvml: NvmlInfo
    visible: tuple[Gpu, ...]
    constraints: InstallConstraints
    shell: Shell
    driver_fault: str | None = None

    def mismatch_codes(self, gpu: Gpu) -> list[MismatchCode]:
        driver = self.nvml.driver
        return mismatch_codes(self.torch.cuda, self.torch.targets, gpu.arch, driver.cuda if driver else None)

    @property
    def usable(self) -> tuple[Gpu, ...]:
        return tuple(gpu for gpu in self.visible if not self.mismatch_codes(gpu) or self.has_only_ptx_for(gpu))

    @property
    def needs_other_torch(self) -> bool:
        return bool(self.visible) and not self.usable and not self.torch.other_gpu

    def cure(self, name: str, *, is_outdated: bool = False) -> list[Step]:
        """The planner's steps for a package at fault. Empty: the tables know no cure."""
        names = frozenset([name])
        needs_torch = self.needs_other_torch and choose_build(self.constraints) is not None
        return planned(Request(self.constraints, needs_torch, names, names if is_outdated else frozenset()), self.shell)

    def has_only_ptx_for(self, gpu: Gpu) -> bool:
        """Whether all depends on the driver compiling torch's PTX, and the driver is new enough to."""
        driver, cuda = self.nvml.driver, self.torch.cuda
        compiles = driver is not None and cuda is not None and driver.cuda >= cuda
        return compiles and bool(self.mismatch_codes(gpu)) and covers(self.torch.targets, gpu.arch, cuda)

    def confirmed_without_code(self, failing: Sequence[Gpu]) -> TorchOnGpus:
        """These facts, once a kernel has failed on the cards: PTX that should have served them does not."""
        cuda = self.torch.cuda
        targets = tuple(t for t in self.torch.targets if not any(t.runs_on(gpu.arch, cuda) for gpu in failing))
        return replace(self, torch=replace(self.torch, targets=targets))


def read_torch_on_gpus(torch: TorchBuild, visible: Sequence[Gpu] | None = None) -> TorchOnGpus:
    gpus = visible_gpus() if visible is None else tuple(visible)
    constraints = read_constraints(torch, (gpu.arch for gpu in gpus))
    return TorchOnGpus(torch, read_nvml(), gpus, constraints, this_shell(), driver_fault(read_nvml()))


def check_torch(facts: TorchOnGpus) -> list[Diagnosis]:
    """The faults in the order that torch meets them. Without any sign of an NVIDIA card there are none."""
    if not facts.visible:
        return [] if facts.torch.other_gpu else _without_gpus(facts)
    failing = [gpu for gpu in facts.visible if facts.mismatch_codes(gpu)]
    codes = {code for gpu in failing for code in facts.mismatch_codes(gpu)}
    if "cpu-only-torch" in codes:
        return [_cpu_build(facts)]
    found = [_old_driver(facts, facts.torch.cuda)] if "driver-too-old" in codes and facts.torch.cuda else []
    if lacking := [gpu for gpu in failing if "torch-lacks-gpu-arch" in facts.mismatch_codes(gpu)]:
        found.append(_lacks_code(facts, lacking))
    return found


def _names(gpus: Sequence[Gpu]) -> str:
    return " and ".join(dict.fromkeys(map(str, gpus)))


def _without_gpus(facts: TorchOnGpus) -> list[Diagnosis]:
    nvml = facts.nvml
    if nvml.gpus:
        summary = f"CUDA_VISIBLE_DEVICES hides {_names(nvml.gpus)} from this process."
        return [describe("device-not-visible", summary=summary, severity="warning")]
    return [describe(facts.driver_fault, NVML=nvml.problem)] if facts.driver_fault else []


def _cpu_build(facts: TorchOnGpus) -> Diagnosis:
    torch, driver = facts.torch, facts.nvml.driver
    return describe(
        "cpu-only-torch",
        summary=f"torch {torch.version} is built without CUDA, so it cannot use {_names(facts.visible)}.",
        fix=facts.shell.fix(*install_steps(facts.constraints, facts.shell)),
        severity="info" if torch.other_gpu else None,
        torch=torch.version,
        driver=driver and driver.version,
    )


def _old_driver(facts: TorchOnGpus, cuda: Release) -> Diagnosis:
    steps = install_steps(facts.constraints, facts.shell)
    if all(facts.mismatch_codes(gpu) == ["driver-too-old"] for gpu in facts.visible):
        update = Manual(update_driver(cuda, facts.constraints, facts.shell))
        if choose_build(facts.constraints):
            steps = [one_of([update], [Note("Or keep it, and install a build that runs on it:"), *steps])]
        elif elsewhere := under_another_python(facts.constraints, facts.shell):
            why = Note("Or keep it, and change Python, since no build for this one runs on it.")
            steps = [one_of([update], [why, *elsewhere])]
        else:
            steps = [update]
    else:
        steps.insert(0, Note("A newer driver alone would not help: this torch also has no code for the card."))
    driver = facts.nvml.driver
    supported = f"driver {driver.version} supports only CUDA {driver.cuda}" if driver else "the driver is older"
    return describe(
        "driver-too-old",
        summary=f"torch {facts.torch.version} is built for CUDA {cuda}, but {supported}.",
        fix=facts.shell.fix(*steps),
        torch=facts.torch.version,
        driver=driver and driver.version,
        gpu=_names(facts.visible),
    )


def _lacks_code(facts: TorchOnGpus, lacking: Sequence[Gpu]) -> Diagnosis:
    torch, driver = facts.torch, facts.nvml.driver
    steps = install_steps(facts.constraints, facts.shell)
    if others := [gpu for gpu in facts.nvml.gpus if not facts.mismatch_codes(gpu)]:
        # By default CUDA counts the fastest card first, and nvidia-smi by bus.
        hide: list[Step] = [
            Note(f"To use only {_names(others)}:"),
            SetVariable("CUDA_DEVICE_ORDER", "PCI_BUS_ID"),
            SetVariable("CUDA_VISIBLE_DEVICES", ",".join(str(gpu.index) for gpu in others)),
        ]
        install = install_steps(replace(facts.constraints, archs=_one_build_for(facts, lacking)), facts.shell)
        steps = [one_of(hide, [Note(f"To use {_names(lacking)}:"), *install])]
    summary = f"torch {torch.version} has no code for {_names(lacking)}."
    may_work = all(map(facts.has_only_ptx_for, lacking))
    return describe(
        "torch-lacks-gpu-arch",
        summary=f"{summary} Whether its PTX serves instead is unknown." if may_work else summary,
        fix=facts.shell.fix(*steps),
        severity="warning" if may_work else None,
        torch=torch.version,
        architectures=" ".join(map(str, torch.targets)),
        driver=driver and driver.version,
    )


def _one_build_for(facts: TorchOnGpus, lacking: Sequence[Gpu]) -> tuple[int, ...]:
    """All the architectures in the machine where one build has them; otherwise those that now go without."""
    every = tuple(gpu.arch for gpu in facts.nvml.gpus)
    has_all = choose_build(replace(facts.constraints, archs=every, driver=None))
    return every if has_all else tuple(gpu.arch for gpu in lacking)
