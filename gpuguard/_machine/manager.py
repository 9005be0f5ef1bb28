"""Which tool manages this environment's packages, and so which commands change them for good."""

import os
import sys
import sysconfig
from pathlib import Path, PurePath
from typing import Literal, NamedTuple

from gpuguard._compat.companions import STACK

from .inventory import installed_distributions, read_text
from .programs import on_path
from .python_origin import is_made_by_uv

Kind = Literal["pip", "uv", "uv project", "pixi", "poetry", "pdm", "external"]


class Manager(NamedTuple):
    kind: Kind = "pip"
    folder: PurePath | None = None  # the project's, or conda's prefix
    by_conda: frozenset[str] = frozenset()  # those of torch and its companions that are conda packages
    has_pip: bool = True


def conda_name(name: str) -> str:
    return "pytorch" if name == "torch" else name


def uv_project_folder() -> Path | None:
    """That of the project whose environment this is."""
    prefix, setting = Path(sys.prefix).resolve(), os.environ.get("UV_PROJECT_ENVIRONMENT") or ".venv"
    try:
        around = (Path.cwd(), *Path.cwd().parents)
    except OSError:  # the working directory has been deleted
        around = ()
    for folder in (Path(sys.prefix).parent, *around):
        is_project = os.path.isfile(folder / "pyproject.toml") and os.path.isfile(folder / "uv.lock")
        if is_project and prefix in ((folder / setting).resolve(), (folder / ".venv").resolve()):
            return folder.resolve()
    return None


def read_manager() -> Manager:
    distributions, prefix = installed_distributions(), Path(sys.prefix)
    has_pip = "pip" in distributions  # even looking for its module makes setuptools drop its distutils
    installers = {
        name: read_text(each.folder / "INSTALLER").strip().lower()
        for name, each in distributions.items()
        if name in STACK
    }
    listed = {path.name.rsplit("-", 2)[0] for path in prefix.glob("conda-meta/*.json")}
    by_conda = frozenset(
        name for name, tool in installers.items() if conda_name(name) in listed and not tool.startswith(("pip", "uv"))
    )
    if os.path.exists(prefix / "conda-meta" / "pixi"):  # PROJECT/.pixi/envs/NAME
        return Manager("pixi", prefix.parents[2] if prefix.match(".pixi/envs/*") else None, by_conda, has_pip)
    if project := uv_project_folder():
        return Manager("uv project", project, has_pip=has_pip)
    kind: Kind = "uv" if not has_pip and (is_made_by_uv() or on_path("uv")) else "pip"
    if sys.prefix == sys.base_prefix and os.path.exists(Path(sysconfig.get_path("stdlib"), "EXTERNALLY-MANAGED")):
        kind = "external"
    elif installers.get("torch", "").startswith(("poetry", "pdm")):
        kind = "pdm" if installers["torch"].startswith("pdm") else "poetry"
    return Manager(kind, prefix if by_conda else None, by_conda, has_pip)
