"""conda, mamba and micromamba, for the packages that they installed."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpuguard._compat.architectures import Target
from gpuguard._compat.builds import Build, published, release_of
from gpuguard._compat.install import InstallConstraints
from gpuguard._compat.toolkits import Release, first_toolkit, last_toolkit
from gpuguard._compat.wheels import Wheel
from gpuguard._machine.manager import conda_name
from gpuguard._machine.programs import on_path

from .commands import Command
from .environment import CONDA, Package
from .output import CannotChange

CPU_MARKERS = ("cpuonly", "pytorch-cpu")  # empty packages that hold pytorch to its CPU build
_CUDA_IN_BUILD = re.compile(r"cu(?:da)?_?(1\d)\.?(\d)")  # cuda129_mkl_py311_..., py3.11_cuda12.4_cudnn9..., py311_cu124
_PYTHON_IN_BUILD = re.compile(r"py(3)\.?(\d+)")


def installed_by_conda(name: str, packages: Sequence[Package]) -> bool:
    """Not where pip has since overwritten conda's files."""
    has_listing = any(package.name == CONDA + conda_name(name) for package in packages)
    return has_listing and not any(package.name == name and package.installer in ("pip", "uv") for package in packages)


@dataclass
class Conda:
    program: Path
    prefix: Path
    channel: str | None  # the one that torch came from, which need not be in any configuration
    python: Release
    _listed: dict[str, list[tuple[str, str]]] = field(default_factory=dict)

    @classmethod
    def find(cls, prefix: Path, packages: Sequence[Package], python: Release) -> Conda:
        named = [Path(os.environ.get(variable, "")) for variable in ("CONDA_EXE", "MAMBA_EXE")]
        bases = (prefix, prefix.parent.parent)  # the base environment, and one in its envs folder
        beside = [base / place for base in bases for place in ("bin/conda", "Scripts/conda.exe")]
        places = [*named, *beside, *map(on_path, ("conda", "mamba", "micromamba"))]
        program = next((place for place in places if place and place.is_absolute() and place.is_file()), None)
        if program is None:
            raise CannotChange("conda installed torch, but no conda, mamba or micromamba is found")
        listing = next(package.listing for package in packages if package.name == f"{CONDA}pytorch")
        url = json.loads(listing.read_bytes()).get("url")  # CHANNEL/linux-64/FILE
        return cls(program, prefix, url.rsplit("/", 2)[0] if url else None, python)

    def _command(self, action: str, *arguments: str) -> Command:
        channel = ("--channel", self.channel) if self.channel and action != "remove" else ()
        prefix = ("--prefix", str(self.prefix)) if action != "search" else ()
        return Command([str(self.program), action, *prefix, *channel, *arguments], {"CONDA_PREFIX": str(self.prefix)})

    def _ask(self, action: str, *arguments: str) -> tuple[Any, str]:
        """Its JSON, which warnings may surround, and all that it printed."""
        output = self._command(action, "--json", *arguments).ask().output
        start = re.search(r"(?m)^\{", output)
        try:
            return json.JSONDecoder().raw_decode(output[start.start() if start else 0 :])[0], output
        except ValueError:
            return {}, output

    def _search(self, name: str) -> list[tuple[str, str]]:
        """The version and the build of each package for this Python."""
        if name not in self._listed:
            answer, _ = self._ask("search", name)
            found = answer.get(name) or answer.get("result", {}).get("pkgs") or []
            self._listed[name] = [(each["version"], each["build"]) for each in found if self._fits(each["build"])]
        return self._listed[name]

    def _fits(self, build: str) -> bool:
        python = _PYTHON_IN_BUILD.search(build)
        return not python or Release(int(python[1]), int(python[2])) == self.python

    def builds(self, now: InstallConstraints) -> Iterator[Build]:
        """A channel does not list a build's cards, so those of its toolkit are assumed until the check."""
        archs = sorted({target.arch for build in published(now.platform) for target in build.targets})
        for version, variant in sorted({(version, _variant(build)) for version, build in self._search("pytorch")}):
            release = release_of(version)
            if release and release.torch == version and variant:
                cuda = Build(release, variant, ()).cuda
                known = [
                    arch for arch in archs if (first_toolkit(arch) or cuda) <= cuda <= (last_toolkit(arch) or cuda)
                ]
                yield Build(release, variant, tuple(map(Target, known)))

    def specification(self, wheel: Wheel, variant: str) -> str | None:
        """What to ask for in the place of this wheel, beside a torch of that variant. None: the channels lack it."""
        name = conda_name(wheel.name)
        builds = [build for version, build in self._search(name) if version == wheel.version]
        for build in builds:
            if (cuda := _CUDA_IN_BUILD.search(build)) and _variant(build) == variant:
                return f"{name}={wheel.version}=*{cuda[0]}*"
        return f"{name}={wheel.version}" if builds and wheel.name != "torch" else None

    def changes(self, specifications: Sequence[str]) -> set[str]:
        """Every package that the solver would add, replace or remove."""
        answer, output = self._ask("install", "--dry-run", "--yes", *specifications)
        if not answer.get("success"):
            problem = answer.get("message") or "; ".join(answer.get("solver_problems", ())) or output
            raise CannotChange(f"conda cannot install {' '.join(specifications)}: {problem.strip()[-600:]}")
        actions = answer.get("actions", {})
        names = {each["name"] for kind in ("LINK", "UNLINK") for each in actions.get(kind, ())}
        if "python" in names:
            raise CannotChange("conda would replace the Python that runs this command")
        return {CONDA + name for name in names}

    def remove_alone(self, names: Sequence[str]) -> Command:
        return self._command("remove", "--yes", "--force", *names)

    def install(self, specifications: Sequence[str]) -> Command:
        return self._command("install", "--yes", *specifications)


def _variant(build: str) -> str:
    found = _CUDA_IN_BUILD.search(build)
    return f"cu{found[1]}{found[2]}" if found else ""
