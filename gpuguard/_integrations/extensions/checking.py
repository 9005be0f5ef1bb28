"""Which of a loaded library's calls are stepped in front of."""

import sys
from pathlib import Path
from types import ModuleType

from gpuguard._core import policy
from gpuguard._core.patches import Patches
from gpuguard._machine.native_code import links_torch
from gpuguard._packages import PROFILES

from . import SITE
from .library import Extension

_HAVE_OWN_GUARDS = tuple(word for each in PROFILES if each.has_own_row for word in (*each.modules, *each.compiled))


def check_library(file: str, module: ModuleType | None, patches: Patches) -> None:
    path = Path(file)
    package = module.__name__.partition(".")[0] if module else _package_at(path)
    if package.startswith(_HAVE_OWN_GUARDS) or not links_torch(path):
        return
    extension = Extension(path, package)
    if extension.is_suspect or SITE in policy.settings.forced:
        from .operators import serve_operators

        serve_operators(extension, patches)
    if extension.is_suspect and module and extension.targets:
        from .functions import stop_launches

        stop_launches(extension, module, patches)


def _package_at(library: Path) -> str:
    """The top-level package whose folder holds the library, or else the library's own name."""
    folders = (folder for folder in reversed(library.parents) if folder.name in sys.modules)
    packages = (folder.name for folder in folders if (folder / "__init__.py").exists())
    return next(packages, library.name.partition(".")[0])
