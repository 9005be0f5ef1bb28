"""From the doctor's diagnoses to the changes that the command offers, as far as the indexes have them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from gpuguard._compat.builds import Build, mismatch_codes
from gpuguard._compat.install import InstallConstraints, Pin, Plan, plan_companions, plan_torch
from gpuguard._compat.wheels import STACK, Wheel, wheel_for
from gpuguard._core.fixes import Install, Uninstall, package_changes
from gpuguard._core.record import Diagnosis
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._diagnosis.checks.torch_fixes import may_replace_torch
from gpuguard._machine.packages import package_folder

from .conda import CPU_MARKERS, Conda, installed_by_conda
from .environment import CONDA, Environment, Package, versions
from .installers import Installer, choose_installer
from .output import FixError
from .project import Project
from .sources import Download, Sources

# These keep their folder from one major version of CUDA to the next, so two of them overwrite each other.
_SHARED_FOLDER = re.compile(r"nvidia-(cudnn|nccl|cusparselt|nvshmem)-cu\d+")
_ANY_BUILD = ("torchao", "bitsandbytes")
_TRITONS = ("triton", "triton-windows", "pytorch-triton")


@dataclass
class Proposal:
    packages: Sequence[Package]  # as they were when it was made
    installer: Installer | None = None
    downloads: list[Download] = field(default_factory=list)
    removals: list[str] = field(default_factory=list)
    conda: Conda | None = None
    conda_specifications: dict[str, str] = field(default_factory=dict)
    conda_removals: list[str] = field(default_factory=list)
    conda_scope: set[str] = field(default_factory=set)  # all that conda may change
    project: Project | None = None
    locked: list[Download] = field(default_factory=list)  # those of the downloads that the project manages
    edits: dict[Path, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)  # what will break, or stay wrong
    losses: dict[str, str] = field(default_factory=dict)  # package that works today -> how it will break
    remaining: dict[str, str] = field(default_factory=dict)  # package -> the fault that it will have afterwards
    passed_over: list[str] = field(default_factory=list)  # why the nearest other builds were not chosen
    aside_because: str = ""  # why it can go only into a side stack
    why_not_offered: list[str] = field(default_factory=list)  # for each part of the doctor's advice that is left out

    @property
    def installs(self) -> list[str]:
        return [*self.conda_specifications, *(download.name for download in self.downloads)]

    @property
    def broken(self) -> list[str]:
        return list(self.losses)

    @property
    def is_empty(self) -> bool:
        return not (self.installs or self.removals)


def is_fixable(diagnosis: Diagnosis) -> bool:
    return diagnosis.severity != "info" and bool(package_changes(diagnosis.fix))


def wanted_installs(diagnoses: Sequence[Diagnosis]) -> Iterator[tuple[str, str, Install]]:
    for step in (step for diagnosis in diagnoses for step in package_changes(diagnosis.fix)):
        for requirement in step.requirements if isinstance(step, Install) else ():
            assert isinstance(step, Install)
            yield canonicalize_name(Requirement(requirement).name), requirement, step


def _unwritten_pins(machine: MachineInfo) -> Iterator[Pin]:
    """Some libraries fail beside certain releases of torchao, although their metadata does not say so."""
    surroundings = machine.packages.get("companions")
    for package in surroundings.packages.values() if surroundings else ():
        if package.torchao_allowed:
            yield Pin(package.name, "torchao", SpecifierSet(package.torchao_allowed))


class Proposer:
    def __init__(
        self, environment: Environment, machine: MachineInfo, torch_index: str | None, aside: bool = False
    ) -> None:
        self.environment, self.machine, self.packages = environment, machine, environment.packages()
        self.installed, self.project = versions(self.packages), None if aside else Project.find()
        self.aside = aside
        own = self.project.names if self.project else ()  # their pins are about to be edited
        pins = (*machine.constraints.pins, *_unwritten_pins(machine))
        self.now = replace(machine.constraints, pins=tuple(pin for pin in pins if pin.owner not in own))
        has_conda_torch = not aside and installed_by_conda("torch", self.packages)
        self.conda = Conda.find(environment.root, self.packages, self.now.python) if has_conda_torch else None
        self.torch_index = torch_index
        self._sources: Sources | None = None
        self.proposal = Proposal(self.packages, conda=self.conda)

    @property
    def sources(self) -> Sources:
        """Made on first use: a conda environment may have neither pip nor uv."""
        if self._sources is None:
            installer = choose_installer(self.environment, self.packages, self.project.folder if self.project else None)
            self._sources, self.proposal.installer = Sources(installer, self.torch_index), installer
        return self._sources

    def proposals(self, diagnoses: Sequence[Diagnosis]) -> Iterator[Proposal]:
        yield self.propose(diagnoses)

    def propose(self, diagnoses: Sequence[Diagnosis]) -> Proposal:
        proposal = self.proposal
        wanted = {name: (requirement, step) for name, requirement, step in wanted_installs(diagnoses)}
        steps = [step for diagnosis in diagnoses for step in package_changes(diagnosis.fix)]
        unwanted = {canonicalize_name(name) for step in steps if isinstance(step, Uninstall) for name in step.packages}
        stack = {name for name in wanted if self._is_in_tables(name, "torch" in wanted)}
        for name in sorted(wanted.keys() - stack):
            if not self._add_as_printed(name, *wanted[name]) and name == "mslk":
                stack.add("xformers")  # an earlier release has its own attention
        if stack and (plan := self._plan(stack, is_damaged="torch" in unwanted)):
            self._add_plan(plan)
        # An uninstall makes room for an install of the same diagnosis, and without that would only do harm.
        for diagnosis in diagnoses:
            if all(name in proposal.installs for name, _, _ in wanted_installs([diagnosis])):
                named = (
                    n for step in package_changes(diagnosis.fix) if isinstance(step, Uninstall) for n in step.packages
                )
                proposal.removals += map(canonicalize_name, named)
        self._finish()
        return proposal

    def _is_in_tables(self, name: str, changes_torch: bool) -> bool:
        if name not in STACK or not (self.now.archs or name != "torch"):
            return False
        if name in _ANY_BUILD:  # beside the present torch, the doctor's own choice stands
            return changes_torch
        return changes_torch or wheel_for(name, self.now.torch or "0.0", self.now.platform) is not None

    def _add_as_printed(self, name: str, requirement: str, step: Install) -> bool:
        if installed_by_conda(name, self.packages):
            self.proposal.why_not_offered.append(f"conda installed {name}, so change it with conda.")
        elif download := self.sources.find_requirement(name, requirement, step.index):
            self.proposal.downloads.append(replace(download, with_dependencies=not (step.no_deps or download.source)))
            return True
        else:
            self.proposal.why_not_offered.append(f"No wheel is found for {requirement}.")
        return False

    def _is_for_conda(self, name: str) -> bool:
        return (not self.aside and installed_by_conda(name, self.packages)) or (
            name == "triton" and name not in self.installed and bool(self.conda)
        )

    def _is_available(self, wheel: Wheel) -> bool:
        if self._is_for_conda(wheel.name):
            return bool(self.conda and self.conda.specification(wheel, wheel.variant))
        return self.sources.find_wheel(wheel) is not None

    def _plan(self, wanted: Collection[str], *, is_damaged: bool) -> Plan | None:
        companions = sorted(set(wanted) - {"torch"})
        if "torch" in wanted:
            plan = self._plan_torch(companions, is_damaged=is_damaged)
            if plan is None:
                self.proposal.why_not_offered.append(self._why_no_torch())
            return plan
        found = [name for name in companions if plan_companions(self.now, [name], self._is_available)]
        if found != companions and may_replace_torch(self.now) and (plan := self._plan_torch(companions)):
            return plan
        missing = (name for name in companions if name not in found)
        self.proposal.why_not_offered += [
            f"No {name} is found that works beside torch {self.now.torch}." for name in missing
        ]
        return plan_companions(self.now, found, self._is_available)

    def _plan_torch(self, companions: Collection[str], *, is_damaged: bool = False) -> Plan | None:
        def stays(wheel: Wheel) -> bool:
            return not is_damaged and str(wheel) == f"torch {self.now.torch}"

        now, builds = self._with_hidden_cards(), list(self.conda.builds(self.now)) if self.conda else None
        for constraints in dict.fromkeys((now, self.now)):
            if plan := plan_torch(constraints, companions, lambda w: stays(w) or self._is_available(w), builds):
                break
        else:
            return None
        works = bool(self.machine.gpus) and self.machine.usable_gpus == self.machine.gpus and not is_damaged
        if works and plan.breaks.keys() & set(companions):  # a working torch would go for nothing
            return None
        if stays(plan.wheels[0]):
            if plan.mismatches:
                return None
            triton = [name for name in companions if name == "triton"]
            kept = plan_companions(self.now, [*triton, *(wheel.name for wheel in plan.wheels[1:])], self._is_available)
            return kept if kept and kept.wheels else None
        return plan

    def _with_hidden_cards(self) -> InstallConstraints:
        """A card that CUDA_VISIBLE_DEVICES hides today should go on working, where one build has code for all."""
        torch, driver = self.machine.torch, self.now.driver
        cards = self.machine.nvml.gpus if torch else ()
        working = [
            gpu.arch for gpu in cards if torch and not mismatch_codes(torch.cuda, torch.targets, gpu.arch, driver)
        ]
        return replace(self.now, archs=tuple(sorted({*self.now.archs, *working})))

    def _why_no_torch(self) -> str:
        cards = " and ".join(f"sm_{arch}" for arch in self.now.archs)
        if plan_torch(self.now) is None:
            return f"No one build of torch runs on {cards}. Choose a card with CUDA_VISIBLE_DEVICES."
        places = "conda's channels" if self.conda else "the configured index"
        places += " or PyTorch's" if self.torch_index and not self.conda else ""
        return f"No better stack for {cards}, this driver and Python {self.now.python} is found in {places}."

    def _add_plan(self, plan: Plan) -> None:
        proposal = self.proposal
        proposal.warnings, proposal.losses = plan.warnings, dict(plan.breaks)
        proposal.remaining = {mismatch.package: mismatch.text for mismatch in plan.mismatches}
        variant = plan.build.variant if plan.build else "cu{}{}".format(*self.now.torch_cuda or ("", ""))
        planned = {wheel.name for wheel in plan.wheels}
        proposal.downloads = [download for download in proposal.downloads if download.name not in planned]
        for wheel in plan.wheels:
            if self.conda and self._is_for_conda(wheel.name):
                proposal.conda_specifications[wheel.name] = self.conda.specification(wheel, variant) or wheel.name
            elif download := self.sources.find_wheel(wheel):
                brings_more = wheel.name in ("torch", *_TRITONS)  # a companion would bring only another torch
                proposal.downloads.append(replace(download, with_dependencies=brings_more))
        if plan.build and not self.conda:
            proposal.removals += self._in_the_way(plan.build)

    def _in_the_way(self, build: Build) -> Iterator[str]:
        """Packages that share files with what the new torch brings. It installs again those that it needs."""
        tritons = [name for name in _TRITONS if name in self.installed]
        if self.now.platform == "windows":
            return
        if tritons != ["triton"]:
            yield from tritons
        for name in self.installed:
            stem, _, major = name.rpartition("-cu")
            majors = {int(major), build.cuda.major} if stem.startswith("nvidia-") and major.isdecimal() else set()
            if majors == {11, 12} or (len(majors) > 1 and _SHARED_FOLDER.fullmatch(name)):
                yield from (name, f"{stem}-cu{build.cuda.major}")

    def _finish(self) -> None:
        proposal = self.proposal
        for download in proposal.downloads:  # or the installer would find nothing to do
            if any(
                Requirement(download.requirement).specifier.filter([self.installed.get(download.name) or "0"], True)
            ):
                proposal.removals.append(download.name)
        removable = (name for name in proposal.removals if not installed_by_conda(name, self.packages))
        proposal.removals = [name for name in dict.fromkeys(removable) if name in self.installed]
        if proposal.removals:
            proposal.installer = self.sources.installer
        if self._sources:
            proposal.why_not_offered += [
                f"{place} did not answer: {why}" for place, why in self._sources.unreachable.items()
            ]
        if self.aside:
            proposal.removals = []
            return
        for name in (*proposal.installs, *proposal.removals):
            self._check_is_ours(name)
        if self.conda and proposal.conda_specifications:
            if "torch" in proposal.conda_specifications:
                proposal.conda_removals = [name for name in CPU_MARKERS if CONDA + name in self.installed]
            # The solver can be asked only once those are gone, so until then anything may change.
            everything = {name for name in self.installed if name.startswith(CONDA)}
            specifications = list(proposal.conda_specifications.values())
            proposal.conda_scope = everything if proposal.conda_removals else self.conda.changes(specifications)
        if self.project and not proposal.is_empty:
            self._add_project(self.project)
        if tool := next(
            (p.installer for p in self.packages if p.name == "torch" and p.installer[:3] in ("poe", "pdm")), ""
        ):
            proposal.warnings.append(f"{tool} installed torch, and will put it back unless you pin the new one there.")

    def _check_is_ours(self, name: str) -> None:
        package = next((package for package in self.packages if package.name == name), None)
        if package and not package.files and not self._is_for_conda(name):
            raise FixError(f"{name} was installed without a list of its files, so it could not be put back.")
        folder = package_folder(name) if package and name.isidentifier() else None
        if folder and folder.parent.resolve() not in self.environment.sites:
            raise FixError(f"`import {name}` finds {folder}, outside this environment, which no install would change.")

    def _add_project(self, project: Project) -> None:
        """`uv sync` removes what the lock lacks, so a package that the user added by hand is not the project's."""
        proposal, locked = self.proposal, {name for name, _ in project.locked()}
        proposal.locked = [
            download
            for download in proposal.downloads
            if download.name in locked or ("torch" in locked and download.name not in self.installed)
        ]
        if proposal.locked or locked & (set(proposal.removals) - set(proposal.installs)) & set(STACK):
            proposal.project, proposal.edits = project, project.edits(proposal.locked, proposal.removals)
