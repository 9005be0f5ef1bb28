"""All the facts that the doctor's rules read. Only this module looks at the machine."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ..._compat.install import Situation
from ..._machine.binaries import is_damaged
from ..._machine.distributions import TritonPackage, XformersPackage, read_triton_package, read_xformers_package
from ..._machine.driver import driver_fault
from ..._machine.gpus import Card, Gpus, read_gpus, visible_cards
from ..._machine.host import Host, read_host
from ..._machine.libraries import Libraries, read_libraries
from ..._machine.packages import package_folder
from ..._machine.ptxas import Ptxas, other_assemblers
from ..._machine.situation import read_situation
from ..._machine.torch_build import TorchBuild, read_build
from ..._machine.triton_install import read_triton
from ..._repairs.toolchain import choose_route
from ..commands import Shell, this_shell
from ..record import Diagnosis
from .toolchain import check_toolchain, read_toolchain
from .torch_cuda import TorchOnCards

_TORCH_LIBRARIES = ("_C.*.so", "_C.*.pyd", "lib/lib*.so", "lib/c10*.dll", "lib/torch*.dll")


@dataclass(frozen=True)
class Assembly:
    """How Triton's kernels reach one kind of card."""

    arch: int
    ptxas: Ptxas | None
    variable: str  # the one that this Triton reads for its ptxas
    fault: Diagnosis | None = None
    is_repairable: bool = False


@dataclass(frozen=True)
class Survey:
    gpus: Gpus
    cards: tuple[Card, ...]  # the visible ones
    driver_fault: str | None
    torch: TorchBuild | None
    torch_folder: Path | None
    torch_damage: Path | None
    triton: TritonPackage
    assemblies: tuple[Assembly, ...]
    xformers: XformersPackage | None
    host: Host
    libraries: Libraries
    situation: Situation
    shell: Shell

    @property
    def torch_on_cards(self) -> TorchOnCards | None:
        if self.torch is None:
            return None
        return TorchOnCards(self.torch, self.gpus, self.cards, self.situation, self.shell, self.driver_fault)

    @property
    def has_usable_card(self) -> bool:
        return bool(self.torch_on_cards and self.torch_on_cards.usable)


def read_survey() -> Survey:
    folder, cards, triton = package_folder("torch"), visible_cards(), read_triton_package()
    torch = read_build(folder) if folder else None
    archs = sorted({card.arch for card in cards})
    return Survey(
        gpus=read_gpus(),
        cards=cards,
        driver_fault=driver_fault(read_gpus()),
        torch=torch,
        torch_folder=folder,
        torch_damage=_first_damaged(folder) if folder else None,
        triton=triton,
        assemblies=_read_assemblies(archs) if triton.version else (),
        xformers=read_xformers_package(),
        host=read_host(),
        libraries=read_libraries(folder),
        situation=read_situation(torch, archs),
        shell=this_shell(),
    )


def _first_damaged(torch: Path) -> Path | None:
    libraries = [path for pattern in _TORCH_LIBRARIES for path in torch.glob(pattern)]
    return next(filter(is_damaged, libraries), None) if libraries else torch / "_C"


def _read_assemblies(archs: list[int]) -> tuple[Assembly, ...]:
    folder = package_folder("triton")
    # `python -m` puts the working directory on sys.path, and no program is run from there.
    triton = read_triton(folder) if folder and folder.absolute().parent != Path.cwd() else None
    if triton is None:
        return ()
    assemblies = []
    for arch in archs:
        chain = read_toolchain(triton, arch)
        fault = check_toolchain(chain)
        is_repairable = fault is not None and choose_route(chain, other_assemblers()) is not None
        assemblies.append(Assembly(arch, chain.ptxas, triton.ptxas_variable(arch), fault, is_repairable))
    return tuple(assemblies)
