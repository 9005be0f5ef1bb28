"""From the doctor's diagnoses to the changes that the command offers, as far as the indexes have them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gpuguard._compat.builds import mismatch_codes, release_near
from gpuguard._compat.companions import STACK
from gpuguard._compat.install import Plan, Request
from gpuguard._compat.planner import Planner, best_plan
from gpuguard._compat.wheels import Wheel
from gpuguard._core.fixes import Install, Uninstall, package_changes
from gpuguard._core.record import Diagnosis
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._diagnosis.checks.one_plan import follows_torch, joint_request, unplanned_installs
from gpuguard._machine.inventory import name_in
from gpuguard._machine.packages import package_folder
from gpuguard._machine.triton_package import TRITONS
from gpuguard._packages import owner_of

from .conda import CPU_MARKERS, Conda, installed_by_conda
from .conflicts import colliding_wheels, pinning_files
from .environment import CONDA, Environment, Package, versions
from .installers import Installer, choose_installer
from .output import CannotChange
from .project import Project
from .sources import Download, Sources


@dataclass
class Proposal:
    packages: Sequence[Package]  # as they were when it was made
    installer: Installer | None = None
    downloads: list[Download] = field(default_factory=list)
    removals: list[str] = field(default_factory=list)  # under a side stack, those to hide
    extensions: list[str] = field(default_factory=list)  # those of the downloads whose faults must then be gone
    conda: Conda | None = None
    conda_specifications: dict[str, str] = field(default_factory=dict)
    conda_removals: list[str] = field(default_factory=list)
    conda_scope: set[str] = field(default_factory=set)  # all that conda may change
    project: Project | None = None
    locked: list[Download] = field(default_factory=list)  # those of the downloads that the project manages
    edits: dict[Path, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)  # the losses, what remains, and all else to know beforehand
    losses: dict[str, str] = field(default_factory=dict)  # package that works today -> how it will break
    remaining: dict[str, str] = field(default_factory=dict)  # package -> the fault that it will have afterwards
    passed_over: list[str] = field(default_factory=list)  # why the nearest other builds were not chosen
    why_not_offered: list[str] = field(default_factory=list)  # for each part of the doctor's advice that is left out

    @property
    def installs(self) -> list[str]:
        return [*self.conda_specifications, *(download.name for download in self.downloads)]

    @property
    def broken(self) -> list[str]:
        return [name for name in self.losses if name not in self.installs]

    @property
    def is_empty(self) -> bool:
        return not (self.installs or self.removals)


def is_fixable(diagnosis: Diagnosis) -> bool:
    return diagnosis.severity != "info" and bool(package_changes(diagnosis.fix))


def wanted_installs(diagnoses: Sequence[Diagnosis]) -> Iterator[tuple[str, str, Install]]:
    for step in (step for diagnosis in diagnoses for step in package_changes(diagnosis.fix)):
        if isinstance(step, Install):
            yield from ((name_in(requirement), requirement, step) for requirement in step.requirements)


class Proposer:
    def __init__(
        self, environment: Environment, machine: MachineInfo, torch_index: str | None, aside: bool = False
    ) -> None:
        self.environment, self.machine, self.packages = environment, machine, environment.packages()
        self.torch_index, self.aside, self.installed = torch_index, aside, versions(self.packages)
        self.project = None if aside else Project.find()
        has_conda_torch = not aside and installed_by_conda("torch", self.packages)
        python = machine.constraints.python
        self.conda = Conda.find(environment.root, self.packages, python) if has_conda_torch else None
        self._sources: Sources | None = None

    @property
    def sources(self) -> Sources:
        """Made on first use: a conda environment may have neither pip nor uv."""
        if self._sources is None:
            folder = self.project.folder if self.project else None
            installer = choose_installer(self.environment, self.packages, folder, aside=self.aside)
            self._sources = Sources(installer, self.torch_index)
        return self._sources

    @property
    def has_heard_every_index(self) -> bool:
        return not self._index_troubles()

    def proposals(self, diagnoses: Sequence[Diagnosis], extensions: Sequence[Download] = ()) -> Iterator[Proposal]:
        """The best first. Where there is none, one empty proposal says why. `extensions` are for today's torch."""
        request = joint_request(diagnoses) or Request(self.machine.constraints)
        printed, reasons = [], []
        for name, requirement, step in unplanned_installs(diagnoses):
            if self._is_for_conda(name):
                download = None
            elif download := self.sources.find_requirement(name, requirement, step.index):
                printed.append(replace(download, with_dependencies=not (step.no_deps or download.source)))
            if download is None and (whole := owner_of(name).name) in STACK:  # another release may not need this part
                request = replace(request, faulty=request.faulty | {whole})
            elif download is None and self._is_for_conda(name):
                raise CannotChange(f"conda installed {name}")
            elif download is None:
                reasons.append(f"No wheel is found for {requirement}.")
        if by_conda := next((each.name for each in extensions if self._is_for_conda(each.name)), None):
            raise CannotChange(f"conda installed {by_conda}")
        is_first = True
        for plan, planner in self._plans(request):
            proposal = self._propose(plan, [*printed, *(() if plan.build else extensions)], diagnoses)
            proposal.extensions = [] if plan.build else [each.name for each in extensions]
            proposal.remaining = {
                name: why for name, why in proposal.remaining.items() if name not in proposal.extensions
            }
            proposal.passed_over = planner.passed_over(plan)
            left = plan.remaining.values() if proposal.is_empty else ()
            prices = planner.price_of_a_cure(plan).values() if plan.build is None else ()
            proposal.why_not_offered = [*reasons, *left, *prices, *self._index_troubles()]
            if self.conda and is_first and proposal.is_empty:
                raise CannotChange("conda's channels have no fitting build")
            if is_first or not proposal.is_empty:
                yield proposal
            is_first = False
        if is_first and self.conda and best_plan(request):
            raise CannotChange("conda's channels have no fitting build")
        if is_first:
            yield Proposal(self.packages, why_not_offered=[self._why_no_torch(request), *self._index_troubles()])

    def _plans(self, request: Request) -> Iterator[tuple[Plan, Planner]]:
        own = self.project.names if self.project else ()  # their pins are about to be edited
        now = replace(request.now, pins=tuple(pin for pin in request.now.pins if pin.owner not in own))
        builds = list(self.conda.builds(now)) if self.conda else None
        is_for_companions = not request.needs_torch and request.faulty <= set(STACK[1:])
        for archs in dict.fromkeys((tuple(sorted({*now.archs, *self._working_cards()})), tuple(sorted({*now.archs})))):
            planner = Planner(replace(request, now=replace(now, archs=archs)), self._is_available, builds)
            plan = None
            for plan in planner.plans():
                # The index that did not answer may have the companion that lets a torch that runs stay.
                if not (plan.build and is_for_companions and self._sources and self._sources.unanswered):
                    yield plan, planner
            if plan:
                return

    def _working_cards(self) -> list[int]:
        """A card that CUDA_VISIBLE_DEVICES hides today should go on working, where one build has code for all."""
        torch, driver = self.machine.torch, self.machine.constraints.driver
        archs = (gpu.arch for gpu in self.machine.nvml.gpus)
        return [arch for arch in archs if torch and not mismatch_codes(torch.cuda, torch.targets, arch, driver)]

    def _is_for_conda(self, name: str) -> bool:
        comes_with_torch = name == "triton" and name not in self.installed and bool(self.conda)
        return not self.aside and (installed_by_conda(name, self.packages) or comes_with_torch)

    def _is_available(self, wheel: Wheel) -> bool:
        if self._is_for_conda(wheel.name) and self.conda is None:
            raise CannotChange(f"conda installed {wheel.name}")
        if self.conda and self._is_for_conda(wheel.name):
            return bool(self.conda.specification(wheel, wheel.variant))
        return self.sources.find_wheel(wheel) is not None

    def _index_troubles(self) -> list[str]:
        return self._sources.troubles() if self._sources else []

    def _why_no_torch(self, request: Request) -> str:
        cards = " and ".join(f"sm_{arch}" for arch in request.now.archs)
        if best_plan(request) is None:
            return f"No one build of torch runs on {cards}. Choose a card with CUDA_VISIBLE_DEVICES."
        places = "the configured index or PyTorch's" if self.torch_index else "the configured index"
        return f"No better stack for {cards}, this driver and Python {request.now.python} is found in {places}."

    def _propose(self, plan: Plan, printed: Sequence[Download], diagnoses: Sequence[Diagnosis]) -> Proposal:
        proposal = Proposal(self.packages, conda=self.conda, warnings=plan.warnings)
        proposal.losses, proposal.remaining = dict(plan.losses), plan.remaining
        self._add_wheels(proposal, plan)
        planned = set(proposal.installs)
        proposal.downloads += [
            each for each in printed if each.name not in planned and not (plan.build and follows_torch(each.name))
        ]
        # An uninstall makes room for an install of the same diagnosis, and without that would only do harm.
        for diagnosis in diagnoses:
            if all(name in proposal.installs for name, _, _ in wanted_installs([diagnosis])):
                steps = (step for step in package_changes(diagnosis.fix) if isinstance(step, Uninstall))
                proposal.removals += (canonicalize_name(name) for step in steps for name in step.packages)
        if plan.build and not self.conda and self.machine.constraints.platform != "windows":
            tritons = [name for name in TRITONS if name in self.installed]
            proposal.removals += tritons if tritons != ["triton"] else ()
        if not self.aside:
            self._fit_in_place(proposal, plan)
        proposal.removals = [name for name in dict.fromkeys(proposal.removals) if name in self.installed]
        if proposal.downloads or proposal.removals:
            proposal.installer = self.sources.installer
            proposal.installer.check_settings()
        return proposal

    def _add_wheels(self, proposal: Proposal, plan: Plan) -> None:
        variant = (
            plan.build.variant if plan.build else "cu{}{}".format(*self.machine.constraints.torch_cuda or ("", ""))
        )
        for wheel in plan.wheels:
            if self.conda and self._is_for_conda(wheel.name):
                proposal.conda_specifications[wheel.name] = self.conda.specification(wheel, variant) or wheel.name
            elif download := self.sources.find_wheel(wheel):
                brings_more = wheel.name in ("torch", *TRITONS)  # a companion would bring only another torch
                proposal.downloads.append(replace(download, with_dependencies=brings_more))

    def _fit_in_place(self, proposal: Proposal, plan: Plan) -> None:
        if plan.build and not self.conda:
            removals, losses = colliding_wheels(plan.build, self.packages)
            proposal.removals += removals
            proposal.warnings += losses.values()
            proposal.losses |= {
                name: f"{proposal.losses.get(name, '')} {text}".strip() for name, text in losses.items()
            }
        for download in proposal.downloads:  # or the installer would find nothing to do
            if any(
                Requirement(download.requirement).specifier.filter([self.installed.get(download.name) or "0"], True)
            ):
                proposal.removals.append(download.name)
        removable = (name for name in proposal.removals if not installed_by_conda(name, self.packages))
        proposal.removals = [name for name in removable if name in self.installed]
        for name in (*proposal.installs, *proposal.removals):
            self._check_is_ours(name)
        if self.conda and proposal.conda_specifications:
            self._add_conda_scope(proposal, self.conda)
        if self.project and not proposal.is_empty:
            self._add_project(proposal, self.project, plan)
        elif plan.build:
            proposal.warnings += pinning_files(str(plan.build), self.environment.root)

    def _add_conda_scope(self, proposal: Proposal, conda: Conda) -> None:
        if "torch" in proposal.conda_specifications:
            proposal.conda_removals = [name for name in CPU_MARKERS if CONDA + name in self.installed]
        # The solver can be asked only once those are gone, so until then anything may change.
        everything = {name for name in self.installed if name.startswith(CONDA)}
        specifications = list(proposal.conda_specifications.values())
        proposal.conda_scope = everything if proposal.conda_removals else conda.changes(specifications)

    def _check_is_ours(self, name: str) -> None:
        package = next((package for package in self.packages if package.name == name), None)
        if package and not package.files and not self._is_for_conda(name):
            raise CannotChange(f"{name} was installed without a list of its files, so it could not be put back")
        folder = package_folder(name) if name.isidentifier() else None
        if folder and folder.parent.resolve() not in self.environment.sites:
            raise CannotChange(f"`import {name}` finds {folder}, outside this environment")

    def _add_project(self, proposal: Proposal, project: Project, plan: Plan) -> None:
        """`uv sync` removes what the lock lacks, so a package that the user added by hand is not the project's."""
        locked = {name for name, _ in project.locked()}
        proposal.locked = [
            download
            for download in proposal.downloads
            if (download.name in locked and not download.name.startswith("nvidia-"))  # torch's pin locks those
            or ("torch" in locked and download.name not in (*self.installed, *locked))
        ]
        if proposal.locked or locked & (set(proposal.removals) - set(proposal.installs)) & set(STACK):
            release = plan.build.release if plan.build else release_near(self.machine.constraints.torch or "0.0")
            first_python = release.python[0] if release else None
            proposal.project, proposal.edits = project, project.edits(proposal.locked, proposal.removals, first_python)
