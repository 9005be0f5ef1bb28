"""pip and uv: what their indexes have, and the commands that install wheels. Each reads its own configuration."""

import ast
import contextlib
import functools
import importlib.util
import json
import os
import re
import sys
import sysconfig
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from gpuguard._compat.toolkits import Release
from gpuguard._machine.inventory import canonical, read_text
from gpuguard._machine.packages import installed_version
from gpuguard._machine.programs import executable, on_path
from gpuguard._machine.python_origin import is_made_by_uv

from .commands import Command, python
from .environment import Environment, Package
from .output import CannotChange, FixError

_WHEELS_ONLY = ("--only-binary", ":all:")
# `-m pip` would run a pip.py in the working directory.
_PIP = "import sys; sys.path[:] = filter(None, sys.path); import runpy; runpy.run_module('pip', None, '__main__', True)"
_FIRST_RAW_PROGRESS, _FIRST_JSON_INDEX = Release(24, 1), Release(25, 1)
_ELSEWHERE = ("target", "prefix", "root")  # each of these settings would send the wheels to another folder
_PIP_FAILURE = re.compile(r"(?m)Could not fetch URL \S+: (.*?)(?: - skipping)?\s*$")
_UV_STATUS = re.compile(r"(?:\(|returned a )(\d{3}) [A-Z][a-z]+")  # (404 Not Found), returned a 403 Forbidden
_SHORT_WAIT = "20"  # seconds, for PyTorch's index, which a firewall may drop in silence


class Unreachable(Exception):
    """The index gave no answer, which is not the same as lacking a wheel."""


class Forbidden(Unreachable):
    """It answered 403, as some also do for a package that they lack."""


class Installer(ABC):
    """`links` is a page or a folder of wheels, used besides the configured index; where it is alone, in its place."""

    name: str

    @abstractmethod
    def has(self, requirement: str, links: str | None = None) -> bool: ...

    @abstractmethod
    def command(self, action: str, *arguments: str) -> Command: ...

    @abstractmethod
    def uninstall(self, names: Sequence[str]) -> Command: ...

    def install(self, requirements: Sequence[str], *options: str) -> Command:
        return self.command("install", *_WHEELS_ONLY, *options, *requirements)

    def constrain(self, file: Path) -> list[str]:
        return ["--constraint", str(file)]

    def check_settings(self) -> None:
        """Raise where the installer's own settings rule out any install of a plan's."""
        return

    def ruled_out(self) -> list[str]:
        """Sentences on the wheels that an index has, and the user's constraints forbid."""
        return []


@dataclass
class Pip(Installer):
    is_user_site: bool = False
    wheel: Path | None = None  # the one that ensurepip bundles, for an environment without pip
    name = "pip"
    _listed: dict[tuple[str, str | None], list[str]] = field(default_factory=dict)
    _forbidding: dict[str, None] = field(default_factory=dict)

    def _python(self, *arguments: str) -> list[str]:
        return python(str(self.wheel / "pip"), *arguments) if self.wheel else python("-c", _PIP, *arguments)

    @functools.cached_property
    def _release(self) -> Release:
        return Release.parse(self.wheel.name.split("-")[1] if self.wheel else installed_version("pip") or "0.0")

    @functools.cached_property
    def _settings(self) -> dict[str, str]:
        """What its files and variables set for an install. Variables come first, and then the command's section."""
        output = Command(self._python("config", "list"), {"PIP_QUIET": "0"}).ask().output
        lines = re.findall(r"(?m)^(global|install|:env:)\.([\w-]+)=(['\"].*['\"])\s*$", output)
        lines.sort(key=lambda line: ("global", "install", ":env:").index(line[0]))
        return {key: value for _, key, text in lines if (value := ast.literal_eval(text))}

    @functools.cached_property
    def _constraints(self) -> list[tuple[Requirement, str]]:
        """`pip index` ignores them, and `pip install` does not."""
        found = []
        for file in self._settings.get("constraint", "").split():
            for line in read_text(file).splitlines():
                with contextlib.suppress(InvalidRequirement):
                    requirement = Requirement(re.split(r"\s#|\s--|\\$", line)[0])
                    if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
                        found.append((requirement, file))
        return found

    def _as_variables(self) -> dict[str, str]:
        """An install's settings, with pip's files turned off: no option takes back a `prefix` that a file sets, and
        `pip index` would not read a mirror from the section [install]. pip ignores an empty variable."""
        settings = self._settings | dict.fromkeys(_ELSEWHERE, "") | {"config-file": os.devnull}
        return {f"PIP_{key.upper().replace('-', '_')}": value for key, value in settings.items()}

    def command(self, action: str, *arguments: str) -> Command:
        variables = self._as_variables() if self._settings and action != "uninstall" else {}
        variables |= {"PIP_QUIET": "0", "PIP_NO_INPUT": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        variables |= {"PIP_ROOT_USER_ACTION": "ignore", "PIP_USER": str(int(self.is_user_site)), "PIP_UPGRADE": "0"}
        variables |= {"PIP_REQUIRE_VIRTUALENV": "0"} if "--target" in arguments or action == "index" else {}
        if self._settings.get("keyring-provider", "auto") == "auto":  # without input, "auto" means none
            provider = "import" if importlib.util.find_spec("keyring") else on_path("keyring") and "subprocess"
            variables |= {"PIP_KEYRING_PROVIDER": provider} if provider else {}
        return Command(self._python(action, *arguments), variables)

    def check_settings(self) -> None:
        if self._settings.get("require-hashes", "no").lower() in ("1", "y", "yes", "t", "true", "on"):
            raise FixError("pip is set to require hashes, and a plan has none. Set PIP_REQUIRE_HASHES=0 to allow it.")

    def has(self, requirement: str, links: str | None = None) -> bool:
        wanted = Requirement(requirement)
        if (key := (wanted.name, links)) not in self._listed:
            self._listed[key] = self.versions(*key)
        versions = list(wanted.specifier.filter(self._listed[key]))
        for constraint, file in self._constraints:
            if versions and canonical(constraint.name) == canonical(wanted.name):
                versions = list(constraint.specifier.filter(versions, prereleases=True))
                self._forbidding |= {} if versions else {f"pip's constraints in {file} allow only {constraint}.": None}
        return bool(versions)

    def ruled_out(self) -> list[str]:
        return list(self._forbidding)

    def versions(self, name: str, links: str | None) -> list[str]:
        place = ("--no-index", "--find-links", links, "--retries", "1", "--timeout", _SHORT_WAIT) if links else ()
        form = ("--json",) if self._release >= _FIRST_JSON_INDEX else ()
        # Only at this level does pip say that a page could not be fetched.
        output = self.command("index", "versions", name, "-vv", *form, *_WHEELS_ONLY, *place).ask().output
        if found := re.search(r'(?m)^\{"name":.*', output):
            return list(json.loads(found[0])["versions"])
        if found := re.search(r"(?m)^Available versions: (.+)", output):
            return found[1].strip().split(", ")
        failures = [text for text in _PIP_FAILURE.findall(output) if not text.startswith("404 ")]
        if other := next((text for text in failures if not text.startswith("403 ")), None):
            raise Unreachable(other)
        if failures and "Fetched page" not in output and "404 Client Error" not in output:
            raise Forbidden(failures[0])
        if "No matching distribution" not in output:
            raise Unreachable(output.strip().rpartition("\n")[2])
        return []

    def install(self, requirements: Sequence[str], *options: str) -> Command:
        progress = ("--progress-bar", "raw") if self._release >= _FIRST_RAW_PROGRESS else ()
        quiet = ("--no-warn-script-location", "--no-warn-conflicts")
        return super().install(requirements, *quiet, *progress, *options)

    def uninstall(self, names: Sequence[str]) -> Command:
        return self.command("uninstall", "--yes", *names)


@dataclass
class Uv(Installer):
    program: Path
    project: Path | None = None  # its settings name the indexes, wherever the command is typed
    name = "uv"

    def command(self, action: str, *arguments: str) -> Command:
        return Command([str(self.program), "pip", action, "--python", sys.executable, *arguments], {}, self.project)

    def install(self, requirements: Sequence[str], *options: str) -> Command:
        """--reinstall makes uv read a page of links anew, where it would trust its copy for ten minutes."""
        is_from_a_page = {"--no-index", "--no-deps"} <= {*options} and "--reinstall" not in options
        return super().install(requirements, *options, *["--reinstall"] * is_from_a_page)

    def has(self, requirement: str, links: str | None = None) -> bool:
        place = ("--no-index", "--find-links", links) if links else ()
        trial = self.install([requirement], "--dry-run", "--no-deps", "--reinstall", *place)
        variables = {"UV_HTTP_TIMEOUT": _SHORT_WAIT, "UV_HTTP_RETRIES": "1"} if links else {}
        answer = Command(trial.arguments, variables, trial.folder).ask()
        said = " ".join(answer.output.split())
        if answer.status == 0:
            return "is yanked" not in said  # uv takes a yanked release that is named exactly, and pip's list omits it
        statuses = set(_UV_STATUS.findall(said))
        if statuses == {"404"} or (not statuses and "No solution found" in said):
            return False
        raise (Forbidden if statuses == {"403"} else Unreachable)(said[-400:])

    def constrain(self, file: Path) -> list[str]:
        """The option replaces the variable, where pip would add to it."""
        return [f"--constraint={each}" for each in (file.as_uri(), *os.environ.get("UV_CONSTRAINT", "").split())]

    def uninstall(self, names: Sequence[str]) -> Command:
        return self.command("uninstall", *names)


def find_uv() -> Path | None:
    """`uv run` names itself in UV, and its installer's folders are not on every launcher's PATH."""
    folders = (Path(sysconfig.get_path("scripts")), Path.home() / ".local" / "bin", Path.home() / ".cargo" / "bin")
    places = (Path(os.environ.get("UV", "")), on_path("uv"), *(folder / executable("uv") for folder in folders))
    return next((place for place in places if place and place.is_absolute() and place.is_file()), None)


def choose_installer(
    environment: Environment, packages: Sequence[Package], project: Path | None, *, aside: bool = False
) -> Installer:
    """The one that installed torch, where it is still to be had: its configuration names the user's mirror."""
    installed_by = next((package.installer for package in packages if package.name == "torch"), "")
    uv, has_pip = find_uv(), installed_version("pip") is not None
    prefers_uv = project or installed_by == "uv" or (installed_by != "pip" and is_made_by_uv())
    if uv and not environment.is_user_site and (prefers_uv or not has_pip):
        return Uv(uv, project)
    if has_pip and not project:
        return Pip(environment.is_user_site and not aside)
    if not aside:
        raise CannotChange("uv manages it, but is not on PATH" if project or is_made_by_uv() else "it has no pip")
    return any_pip()


def any_pip() -> Pip:
    """For work outside the environment: its own, or the one that comes with Python."""
    if installed_version("pip") is not None:
        return Pip()
    bundled = Path(sysconfig.get_path("stdlib"), "ensurepip", "_bundled"), sysconfig.get_config_var("WHEEL_PKG_DIR")
    if wheel := next((path for folder in bundled if folder for path in Path(folder).glob("pip-*.whl")), None):
        return Pip(wheel=wheel)
    raise FixError(
        "This Python has no pip, and uv is not on PATH. Install either; an embedded Python takes get-pip.py."
    )
