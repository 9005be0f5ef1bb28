"""Patch points whose module a library has moved. Nothing imports it any more, so their patches would never go in."""

import importlib
import pkgutil
import sys
from collections.abc import Iterator

from packaging.specifiers import SpecifierSet

from gpuguard._core.integration import Integration, PatchPoint
from gpuguard._machine.packages import installed_version, package_folder

from . import INTEGRATIONS


def moved_targets(integration: Integration, library: str | None = None) -> Iterator[str]:
    """In words, for one library or for all. It imports none of them."""
    for point in _expected(integration):
        if library in (None, point.library) and not _exists(point.target.removesuffix(".*")):
            yield f"{point.library} {installed_version(point.library)} has no module {point.target}"


def import_targets(sites: str) -> None:
    """Make these sites' patches go in. One that misses a name in its module then says so, as `guard-error`."""
    for point in (point for each in INTEGRATIONS if each.site in sites.split() for point in _expected(each)):
        try:
            importlib.import_module(point.target.removesuffix(".*"))
        except Exception:  # a package that does not load is another check's to name
            continue


def _expected(integration: Integration) -> Iterator[PatchPoint]:
    """One point for each module that the installed release of its library should have."""
    for point in {point.target: point for point in integration.patch_points}.values():
        if point.releases is not None and point.library not in sys.stdlib_module_names:
            version = installed_version(point.library)
            if version and any(SpecifierSet(point.releases).filter([version], prereleases=True)):
                yield point


def _exists(module: str) -> bool:
    """A library that cannot be found has moved nothing, and neither has a program's stub of it."""
    library, *parts = module.split(".")
    if not parts or (folder := package_folder(library)) is None or not any(folder.glob("*/__init__.py")):
        return True
    finder = pkgutil.get_importer(str(folder.joinpath(*parts[:-1])))
    return bool(finder and finder.find_spec(module))
