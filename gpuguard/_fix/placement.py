"""The one rule for going aside: the environment itself changes only where that is safe, and lasts."""

import os
import shutil
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from gpuguard._compat.companions import STACK
from gpuguard._machine.inventory import installed_distributions, read_text

from . import backup, record
from .environment import Environment, Package, versions
from .installing import scope_of
from .processes import users_of
from .proposal import Proposal

_SYNCING_TOOLS = ("poetry", "pdm", "pipenv")
_COPYING_DISKS = ("overlay", "fuse.fuse-overlayfs", "vfat", "exfat")  # in a container, a link copies the image's file


def before_planning(environment: Environment) -> str:
    """Why no plan may change this environment, or nothing."""
    if environment.refusal:
        return environment.refusal
    packages = environment.packages()
    installer = next((package.installer for package in packages if package.name == "torch"), "")
    if tool := next((tool for tool in _SYNCING_TOOLS if installer.startswith(tool)), None):
        return f"{tool} manages this environment, and would take a change back"
    last, now = record.latest(environment.records), versions(packages)
    for name in last.after.keys() & last.before.keys() & {"torch", *STACK} if last else ():
        if last and last.before[name] == now.get(name) != last.after[name]:
            return f"something, such as a launcher, has put {name} {now[name]} back since the last fix"
    return ""


def for_plan(proposal: Proposal, environment: Environment) -> str:
    """Why this plan may not, or nothing."""
    scope = scope_of(proposal)
    if outside := _outside(environment, proposal.packages, scope):
        return f"{outside} lies outside this environment, and others may use it"
    if users := jobs_using(proposal.packages, [*proposal.installs, *proposal.removals]):
        return f"the environment is in use by {users}"
    needed = _size(backup.files_of(proposal.packages, proposal.installs)) + room_for_saving(proposal, environment)
    if needed > (free := shutil.disk_usage(environment.root).free):
        return f"a backup and the new builds need about {needed / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB are free"
    return ""


def jobs_using(packages: Sequence[Package], names: Collection[str]) -> str:
    """A job that has torch may import any of its companions later."""
    libraries = (package.name for package in packages if package.name.startswith(backup.CUDA_LIBRARIES))
    return users_of(backup.files_of(packages, {"torch", "conda:pytorch", *libraries, *names}))


def room_for_saving(proposal: Proposal, environment: Environment) -> int:
    mounts = (line.split() for line in read_text("/proc/self/mounts").splitlines())
    kinds = {Path(place.replace(r"\040", " ")): kind for _, place, kind, *_ in mounts}
    site = environment.sites[0]
    if next((kinds[folder] for folder in (site, *site.parents) if folder in kinds), "") not in _COPYING_DISKS:
        return 0
    return _size(backup.files_at_stake(environment, proposal.packages, scope_of(proposal)))


def _outside(environment: Environment, packages: Sequence[Package], scope: Collection[str]) -> Path | None:
    """As in the user's own site, in a virtual environment's base, or behind a link."""
    places = backup.top_entries(environment, backup.files_of(packages, scope))
    if "torch" in scope and (torch := installed_distributions().get("torch")):
        places.add(Path(torch.site, "torch"))
    homes = (environment.root, environment.sites[0])
    folders = (place.resolve() for place in sorted(places) if place.is_dir())
    return next((folder for folder in folders if not any(map(folder.is_relative_to, homes))), None)


def _size(paths: Iterable[str]) -> int:
    return sum(os.lstat(path).st_size for path in paths if os.path.lexists(path))
