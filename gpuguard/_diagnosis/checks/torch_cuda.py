"""Whether the installed torch can use the cards."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..._compat.architectures import covers
from ..._compat.builds import Obstacle, obstacles
from ..._compat.install import Situation, choose_build
from ..._compat.toolkits import Release
from ..._machine.driver import driver_fault
from ..._machine.gpus import Card, Gpus, read_gpus, visible_cards
from ..._machine.situation import read_situation
from ..._machine.torch_build import TorchBuild
from ..catalogue import describe
from ..commands import Shell, this_shell
from ..record import Diagnosis
from .torch_fixes import install_steps, under_another_python, update_driver


@dataclass(frozen=True)
class TorchOnCards:
    torch: TorchBuild
    gpus: Gpus
    visible: tuple[Card, ...]
    situation: Situation
    shell: Shell
    driver_fault: str | None = None

    def obstacles(self, card: Card) -> list[Obstacle]:
        driver = self.gpus.driver
        return obstacles(self.torch.cuda, self.torch.targets, card.arch, driver.cuda if driver else None)

    @property
    def usable(self) -> tuple[Card, ...]:
        return tuple(card for card in self.visible if not self.obstacles(card) or self.has_only_ptx_for(card))

    def has_only_ptx_for(self, card: Card) -> bool:
        """Whether all depends on the driver compiling torch's PTX, and the driver is new enough to."""
        driver, cuda = self.gpus.driver, self.torch.cuda
        compiles = driver is not None and cuda is not None and driver.cuda >= cuda
        return compiles and bool(self.obstacles(card)) and covers(self.torch.targets, card.arch)

    def confirmed_without_code(self, failing: Sequence[Card]) -> TorchOnCards:
        """These facts, once a kernel has failed on the cards: PTX that should have served them does not."""
        targets = tuple(t for t in self.torch.targets if not any(t.runs_on(card.arch) for card in failing))
        return replace(self, torch=replace(self.torch, targets=targets))


def read_torch_on_cards(torch: TorchBuild, visible: Sequence[Card] | None = None) -> TorchOnCards:
    cards = visible_cards() if visible is None else tuple(visible)
    situation = read_situation(torch, (card.arch for card in cards))
    return TorchOnCards(torch, read_gpus(), cards, situation, this_shell(), driver_fault(read_gpus()))


def check_torch(facts: TorchOnCards) -> list[Diagnosis]:
    """The faults in the order that torch meets them. Without any sign of an NVIDIA card there are none."""
    if not facts.visible:
        return [] if facts.torch.other_gpu else _without_cards(facts)
    failing = [card for card in facts.visible if facts.obstacles(card)]
    codes = {code for card in failing for code in facts.obstacles(card)}
    if "cpu-only-torch" in codes:
        return [_cpu_build(facts)]
    found = [_old_driver(facts, facts.torch.cuda)] if "driver-too-old" in codes and facts.torch.cuda else []
    if lacking := [card for card in failing if "torch-lacks-gpu-arch" in facts.obstacles(card)]:
        found.append(_lacks_code(facts, lacking))
    return found


def _names(cards: Sequence[Card]) -> str:
    return " and ".join(dict.fromkeys(map(str, cards)))


def _without_cards(facts: TorchOnCards) -> list[Diagnosis]:
    gpus = facts.gpus
    if gpus.cards:
        summary = f"CUDA_VISIBLE_DEVICES hides {_names(gpus.cards)} from this process."
        return [describe("device-not-visible", summary=summary, severity="warning")]
    return [describe(facts.driver_fault, NVML=gpus.problem)] if facts.driver_fault else []


def _cpu_build(facts: TorchOnCards) -> Diagnosis:
    torch, driver = facts.torch, facts.gpus.driver
    return describe(
        "cpu-only-torch",
        summary=f"torch {torch.version} is built without CUDA, so it cannot use {_names(facts.visible)}.",
        fix="\n".join(install_steps(facts.situation, facts.shell)),
        severity="info" if torch.other_gpu else None,
        torch=torch.version,
        driver=driver and driver.version,
    )


def _old_driver(facts: TorchOnCards, cuda: Release) -> Diagnosis:
    steps = install_steps(facts.situation, facts.shell)
    if all(facts.obstacles(card) == ["driver-too-old"] for card in facts.visible):
        update = update_driver(cuda, facts.shell)
        if choose_build(facts.situation):
            steps = [f"{update} Or keep it, and install a build that runs on it:", *steps]
        elif elsewhere := under_another_python(facts.situation, facts.shell):
            steps = [f"{update} Or keep it, and change Python, since no build for this one runs on it.", *elsewhere]
        else:
            steps = [update]
    else:
        steps.insert(0, "A newer driver alone would not help: this torch also has no code for the card.")
    driver = facts.gpus.driver
    supported = f"driver {driver.version} supports only CUDA {driver.cuda}" if driver else "the driver is older"
    return describe(
        "driver-too-old",
        summary=f"torch {facts.torch.version} is built for CUDA {cuda}, but {supported}.",
        fix="\n".join(steps),
        torch=facts.torch.version,
        driver=driver and driver.version,
        card=_names(facts.visible),
    )


def _lacks_code(facts: TorchOnCards, lacking: Sequence[Card]) -> Diagnosis:
    torch, driver = facts.torch, facts.gpus.driver
    steps = install_steps(facts.situation, facts.shell)
    if others := [card for card in facts.gpus.cards if not facts.obstacles(card)]:
        # By default CUDA counts the fastest card first, and nvidia-smi by bus.
        steps = [
            f"To use only {_names(others)}:",
            facts.shell.set_variable("CUDA_DEVICE_ORDER", "PCI_BUS_ID"),
            facts.shell.set_variable("CUDA_VISIBLE_DEVICES", ",".join(str(card.index) for card in others)),
            f"To use {_names(lacking)}:",
            *install_steps(replace(facts.situation, archs=_one_build_for(facts, lacking)), facts.shell),
        ]
    summary = f"torch {torch.version} has no code for {_names(lacking)}."
    may_work = all(map(facts.has_only_ptx_for, lacking))
    return describe(
        "torch-lacks-gpu-arch",
        summary=f"{summary} Whether its PTX serves instead is unknown." if may_work else summary,
        fix="\n".join(steps),
        severity="warning" if may_work else None,
        torch=torch.version,
        architectures=" ".join(map(str, torch.targets)),
        driver=driver and driver.version,
    )


def _one_build_for(facts: TorchOnCards, lacking: Sequence[Card]) -> tuple[int, ...]:
    """All the architectures in the machine where one build has them; otherwise those that now go without."""
    every = tuple(card.arch for card in facts.gpus.cards)
    has_all = choose_build(replace(facts.situation, archs=every, driver=None))
    return every if has_all else tuple(card.arch for card in lacking)
