"""Installed packages, read without importing them."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import sys
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement


def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def required_versions(distribution: str, dependency: str) -> Requirement | None:
    """What an installed distribution asks of a dependency, on whichever platform."""
    try:
        lines = importlib.metadata.requires(distribution) or []
        return next((r for r in map(Requirement, lines) if r.name == dependency), None)
    except (importlib.metadata.PackageNotFoundError, InvalidRequirement):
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
