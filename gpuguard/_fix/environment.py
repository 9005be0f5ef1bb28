"""The packages of this environment with their files, and whether they may be changed."""

import csv
import functools
import json
import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gpuguard._machine.inventory import Distribution, installed_distributions, read_text

CONDA = "conda:"  # before the name of a conda package, which is listed beside the Python package that it holds


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    listing: Path  # the file that lists its files: RECORD, or conda's JSON
    installer: str

    @functools.cached_property
    def requirements(self) -> dict[str, Requirement]:
        """Those that hold on this machine, without extras."""
        metadata = Distribution(self.name, str(self.listing.parent.parent), self.listing.parent.name)
        found = () if self.name.startswith(CONDA) else metadata.requirements_here(lambda name: True)
        return {canonicalize_name(each.name): each for each in found}

    @functools.cached_property
    def files(self) -> frozenset[str]:
        """Absolute paths. Empty: it was installed without a list, so it cannot be saved."""
        base = self.listing.parent.parent
        try:
            text = self.listing.read_text(encoding="utf-8", errors="surrogateescape")
            if self.name.startswith(CONDA):
                names = json.loads(text)["files"]
            else:
                names = [row[0] for row in csv.reader(text.splitlines()) if row]
                names += files_under(self.listing.parent)
        except (OSError, ValueError, KeyError, csv.Error):
            return frozenset()
        return frozenset(os.path.normpath(os.path.join(base, name)) for name in (*names, self.listing))

    @property
    def installed_at(self) -> int:
        """In nanoseconds, by the clock of its disk."""
        return next(path for path in (self.listing, self.listing.parent) if os.path.lexists(path)).lstat().st_mtime_ns


def files_under(folder: str | Path) -> Iterator[str]:
    for parent, _, names in os.walk(folder):
        yield from (os.path.join(parent, name) for name in names)


@dataclass(frozen=True)
class Environment:
    root: Path  # the records are kept under it, on the packages' own disk
    sites: tuple[Path, ...]  # the first gets new packages; an installer also removes them from the others
    refusal: str = ""  # why its packages may not be changed
    is_user_site: bool = False

    @property
    def records(self) -> Path:
        return self.root / ".gpuguard-fix"

    def packages(self) -> list[Package]:
        found = []
        # pip parks the old files as ~orch-2.6.0.dist-info while it works, and macOS leaves ._ files on other disks.
        for folder in (folder for each in self.sites for folder in sorted(each.glob("[!~.]*.*-info"))):
            name, version, *_ = (*folder.stem.split("-"), "")
            installer = read_text(folder / "INSTALLER").strip().lower()
            found.append(Package(canonicalize_name(name), version, folder / "RECORD", installer))
        for listing in sorted(self.root.glob("conda-meta/*-*-*.json")):
            name, version, build = listing.stem.rsplit("-", 2)
            found.append(Package(CONDA + name, f"{version} {build}", listing, "conda"))
        return found


def versions(packages: Iterable[Package]) -> dict[str, str]:
    return {package.name: package.version for package in packages}


def own_versions() -> dict[str, str]:
    """Of all that this Python imports, also from outside the environment."""
    return {name: each.version for name, each in installed_distributions().items()}


def with_dependencies(names: Iterable[str], packages: Iterable[Package]) -> set[str]:
    by_name, found, waiting = {package.name: package for package in packages}, set(), list(names)
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += by_name[name].requirements if name in by_name else ()
    return found


def this_environment() -> Environment:
    own = tuple(dict.fromkeys(Path(sysconfig.get_path(kind)).resolve() for kind in ("purelib", "platlib")))
    root, is_virtual = Path(sys.prefix).resolve(), sys.prefix != sys.base_prefix
    user = (Path(site.getusersitepackages()).resolve(),) if site.ENABLE_USER_SITE and not is_virtual else ()
    if not is_virtual and Path(sysconfig.get_path("stdlib"), "EXTERNALLY-MANAGED").exists():
        return Environment(root, own + user, "this Python is externally managed")
    for marker, refusal in (("pixi", "pixi manages this environment"), ("frozen", "this environment is frozen")):
        if (root / "conda-meta" / marker).exists():
            return Environment(root, own + user, refusal)
    if is_writable(root) and is_writable(own[0]):
        return Environment(root, own + user)
    if user and user[0].is_dir() and is_writable(user[0]):
        return Environment(user[0].parent, user, is_user_site=True)
    return Environment(root, own + user, f"you may not write to {own[0]}")


def is_writable(folder: Path) -> bool:
    if sys.platform != "win32":
        return os.access(folder, os.W_OK)
    # There, os.access ignores permissions, and tempfile takes a denial for a name in use and tries again for ever.
    trial = folder / f".gpuguard-{os.getpid()}"
    try:
        trial.touch()
        trial.unlink()
    except PermissionError:
        return False
    except OSError:  # a full disk is reported later, when it matters
        pass
    return True
