"""Building a side stack: the fitting packages go into a private folder, and are checked there first."""

import filecmp
import json
import os
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from gpuguard._compat.builds import mismatch_codes
from gpuguard._compat.companions import STACK
from gpuguard._core.files import write_whole
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._machine.dependents import torch_dependents
from gpuguard._machine.inventory import installed_distributions
from gpuguard._side_stack import cards, stored

from . import installing, side_store
from .backup import CUDA_LIBRARIES, link_or_copy
from .commands import Runner
from .environment import Environment, Package, own_versions
from .exclusion import INSTALLER_LOCK, interruptible, uninterrupted
from .output import FixError, Output
from .proposal import Proposal
from .record import now
from .sources import Download

_ARCHS = range(30, 200)


def carry_out(
    proposal: Proposal, machine: MachineInfo, because: str, output: Output, check: Callable[[str], None]
) -> dict[str, Any]:
    """`check` gets the record on trial, and raises to reject it. Until it has passed, no other Python is affected."""
    home = Path(stored.home_in_store())
    side_store.sweep(home)
    folder, trial = side_store.new_folder(home), home / "trial.json"
    runner = Runner(output, home / INSTALLER_LOCK, home / "tmp")
    try:
        with interruptible():
            runner.scratch.mkdir(exist_ok=True)
            _fill(folder, proposal, runner)
            write_whole(trial, json.dumps(_describe(folder, proposal, machine, because), indent=1).encode())
            check(str(trial))
        with uninterrupted():
            trial.replace(home / stored.RECORD)
    finally:
        with uninterrupted():
            side_store.sweep(home)
    return stored.read(str(home / stored.RECORD))


def _packages_in(folder: str | Path) -> dict[str, Package]:
    return {package.name: package for package in Environment(Path(folder), (Path(folder),)).packages()}


def is_laid_already(proposal: Proposal) -> bool:
    stack, requests = side_store.current(), {each.name: _request(each) for each in proposal.downloads}
    is_same = stack and stack["requests"] == requests and {*proposal.removals} <= {*stack["hidden"], *stack["packages"]}
    return bool(stack and is_same and side_store.is_intact(stack))


def _request(download: Download) -> str:
    """What tells one build from another, without the URL, which may hold a password."""
    return f"{download.requirement} {download.source.variant if download.source else ''}".strip()


def _fill(folder: Path, proposal: Proposal, runner: Runner) -> None:
    """Each wheel is installed apart, since pip does not merge folders such as nvidia/ into a target."""
    assert proposal.installer
    own, others = own_versions(), list(side_store.whole_stacks())
    for download in sorted(proposal.downloads, key=lambda each: (each.with_dependencies, each.name == "torch")):
        present = own | {name: package.version for name, package in _packages_in(folder).items()}
        twins = (each for each in others if each["requests"].get(download.name) == _request(download))
        offers = (_with_what_it_needs(download, _packages_in(each["folder"]), present) for each in twins)
        if packages := next(filter(None, offers), None) if "==" in download.requirement else None:
            runner.output.say(f"Sharing {download.name} {download.version} with another side stack")
        else:
            target = tempfile.mkdtemp(prefix="t", dir=runner.scratch)
            ranges = installing.held_ranges(proposal.packages, installing.scope_of(proposal))
            installing.install(proposal.installer, [download], ranges, runner, "--target", target)
            if not (packages := _with_what_it_needs(download, _packages_in(target), present)):
                raise FixError(
                    f"{proposal.installer.name} did not put {download.name} and all that it needs in {target}."
                )
        for package in packages:
            if package.name not in _packages_in(folder):
                _link(package, folder, [each["folder"] for each in others if package.name in each["packages"]])


def _with_what_it_needs(
    download: Download, offered: Mapping[str, Package], present: Mapping[str, str]
) -> list[Package]:
    """Less the dependencies that the environment has. Empty: something is missing."""
    # torch looks for NVIDIA's libraries beside its own folder, so they all go with it.
    libraries = [name for name in offered if name.startswith(CUDA_LIBRARIES)] if download.name == "torch" else []
    chosen, waiting = {}, [download.name, *libraries]
    while waiting:
        if (name := waiting.pop()) not in offered:
            return []
        if name not in chosen:
            chosen[name] = offered[name]
            for needed, asked in chosen[name].requirements.items() if download.with_dependencies else ():
                if not (needed in present and any(asked.specifier.filter([present[needed]], True))):
                    waiting.append(needed)
    return list(chosen.values())


def _link(package: Package, folder: Path, others: Collection[str]) -> None:
    """Hard links, so that the files last for as long as any side stack has them. The environment's scripts serve."""
    source = package.listing.parent.parent
    for file in map(Path, package.files):
        if file.is_relative_to(source) and not file.is_relative_to(source / "bin") and file.is_file():
            target = folder / file.relative_to(source)
            twins = (Path(other, file.relative_to(source)) for other in others)
            twin = next((twin for twin in twins if twin.is_file() and _is_same(twin, file)), file)
            target.parent.mkdir(parents=True, exist_ok=True)
            if not target.exists():
                link_or_copy(str(twin), str(target))


def _is_same(one: Path, other: Path) -> bool:
    return one.samefile(other) or filecmp.cmp(one, other, shallow=False)


def _describe(folder: Path, proposal: Proposal, machine: MachineInfo, because: str) -> dict[str, Any]:
    packages, own = _packages_in(folder), installed_distributions()
    modules = {entry.name.partition(".")[0] for entry in folder.iterdir() if not entry.name.endswith(("-info", ".pth"))}
    hidden = sorted({*_overwritten(proposal, folder, packages), *proposal.removals} - packages.keys())
    absent = {module for name, each in torch_dependents(hidden).items() if name in hidden for module in each.modules}
    # A later upgrade of sympy, say, would be without effect. NVIDIA's wheels belong to the torch beside them.
    shadowed = (name for name in packages if not name.startswith(CUDA_LIBRARIES))
    watched = sorted({"torch", *STACK, *proposal.installs, *hidden, *shadowed})
    places = {sysconfig.get_path("purelib"), *(own[name].site for name in (*watched, *packages) if name in own)}
    return {
        "schema": stored.SCHEMA,
        "time": now(),
        "because": because,
        "prefix": stored.prefix(),
        "python": sys.implementation.cache_tag,
        "platform": sysconfig.get_platform(),
        "folder": folder.name,
        "requests": {download.name: _request(download) for download in proposal.downloads},
        "packages": {name: package.version for name, package in packages.items()},
        "modules": sorted(modules - {"__pycache__"}),
        "hidden": hidden,
        "absent": sorted({module.partition(".")[0] for module in absent} - modules),
        "places": sorted(map(_relative, places)),
        "watched": watched,
        "beneath": stored.listed(places, watched),
        "machine": cards.identity(),
        "own_torch_needs": _own_torch_needs(machine) if "torch" in packages else None,
    }


def _overwritten(proposal: Proposal, folder: Path, packages: Collection[str]) -> Iterator[str]:
    """The environment's packages whose module the side stack has under another name, as triton has triton-nightly's."""
    modules = {str(file.relative_to(folder)) for file in folder.glob("*/__init__.py") if file.parent.name != "nvidia"}
    for package in proposal.packages:
        files = {os.path.join(package.listing.parent.parent, module) for module in modules}
        if package.name not in packages and package.listing.name == "RECORD" and files & package.files:
            yield package.name


def _relative(place: str) -> str:
    """So that a portable environment can be moved."""
    path = Path(place).absolute()
    return path.relative_to(sys.prefix).as_posix() if path.is_relative_to(sys.prefix) else str(path)


def _own_torch_needs(machine: MachineInfo) -> dict[str, Any] | None:
    """None where no other card or driver would make the side stack needless."""
    torch = machine.torch
    if not torch or not torch.cuda or machine.usable_gpus == machine.gpus:
        return None
    archs = [arch for arch in _ARCHS if not mismatch_codes(torch.cuda, torch.targets, arch, None)]
    return {"archs": archs, "cuda": torch.cuda.major * 1000}
