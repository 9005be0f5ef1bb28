"""Installed packages, read without importing them."""

import importlib.util
import sys
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from .inventory import canonical, installed_distributions


def installed_version(distribution: str) -> str | None:
    found = installed_distributions().get(canonical(distribution))
    return (found and found.version) or None


def required_versions(distribution: str, dependency: str) -> SpecifierSet | None:
    """What an installed distribution asks of a dependency, on whichever platform."""
    found = installed_distributions().get(canonical(distribution))
    clauses = found.requirements().get(dependency) if found else None
    try:
        return None if clauses is None else SpecifierSet(clauses)
    except InvalidSpecifier:
        return None


def package_folder(name: str) -> Path | None:
    """Where `import name` leads, for a top-level package."""
    module = sys.modules.get(name)
    if module is not None:
        folders = getattr(module, "__path__", None)
    else:
        spec = None if name in sys.modules else importlib.util.find_spec(name)
        folders = spec.submodule_search_locations if spec else None
    return next((Path(folder) for folder in folders or ()), None)


def module_file(name: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # in sys.modules, without a spec
        return None
    return Path(spec.origin) if spec and spec.origin else None


def is_triton_imported(folder: Path) -> bool:
    """Whether this process has the Triton in that folder, far enough to be asked about its back end."""
    folders = getattr(sys.modules.get("triton"), "__path__", ())
    return folder in map(Path, folders) and "triton.backends" in sys.modules
