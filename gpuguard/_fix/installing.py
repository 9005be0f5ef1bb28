"""Giving a proposal's wheels to the installer, for the environment or for a side stack."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence

from packaging.version import InvalidVersion, Version

from gpuguard._compat.companions import STACK

from .backup import CUDA_LIBRARIES
from .commands import Runner
from .environment import CONDA, Package, versions, with_dependencies
from .installers import Installer
from .output import FixError
from .proposal import Proposal
from .sources import Download

# What some release of torch or a companion requires, although the installed one may not.
_TORCH_NEEDS = (
    "filelock fsspec jinja2 markupsafe mpmath networkx numpy pillow setuptools sympy triton typing-extensions"
)


def scope_of(proposal: Proposal) -> set[str]:
    """The packages that may change. The installer is told to leave all others."""
    names = with_dependencies((each.name for each in proposal.downloads if each.with_dependencies), proposal.packages)
    names -= set(STACK)
    if any(download.name == "torch" for download in proposal.downloads):
        names |= {*_TORCH_NEEDS.split(), *(p.name for p in proposal.packages if p.name.startswith(CUDA_LIBRARIES))}
    names -= {package.name for package in proposal.packages if not package.files}
    return {*names, *proposal.installs, *proposal.removals, *proposal.conda_scope}


def install(
    installer: Installer, downloads: Sequence[Download], constraints: Iterable[str], runner: Runner, *options: str
) -> None:
    file = runner.scratch / "constraints.txt"
    file.write_text("\n".join(constraints), encoding="utf-8")
    alone: dict[str | None, list[Download]] = {}
    for download in downloads:
        if download.with_dependencies:
            _install_with_dependencies(installer, download, [*installer.constrain(file), *options], runner)
        else:
            alone.setdefault(download.source.links if download.source else None, []).append(download)
    for links, group in alone.items():
        place = ("--no-index", "--find-links", links) if links else ()
        command = installer.install([each.requirement for each in group], "--no-deps", *place, *options)
        runner.run(_title(group, installer), command)


def _install_with_dependencies(installer: Installer, download: Download, options: list[str], runner: Runner) -> None:
    source, title = download.source, _title([download], installer)
    options += ["--find-links", source.links] if source else []
    try:
        runner.run(title, installer.install([download.requirement], *options))
    except FixError:
        if source is None or source.is_flat:
            raise
        # A machine may reach only the mirror of PyTorch's index, which also has all that torch requires.
        runner.output.say("Trying again, with its dependencies from PyTorch's index too")
        runner.run(title, installer.install([download.requirement], *options, "--extra-index-url", source.url))


def _title(downloads: Sequence[Download], installer: Installer) -> str:
    return f"Installing {', '.join(f'{each.name} {each.version}' for each in downloads)} with {installer.name}"


def _staying(packages: Sequence[Package], scope: Collection[str]) -> Iterator[Package]:
    present = versions(packages)
    for package in packages:
        if (
            not package.name.startswith(CONDA)
            and package.name not in scope
            and present[package.name] == package.version
        ):
            yield package


def held_versions(packages: Sequence[Package], scope: Collection[str]) -> Iterator[str]:
    """Whatever was not saved stays."""
    for package in _staying(packages, scope):
        with contextlib.suppress(InvalidVersion):
            yield f"{package.name}=={Version(package.version)}"


def held_ranges(packages: Sequence[Package], scope: Collection[str]) -> Iterator[str]:
    """What the packages that stay ask of torch's dependencies, such as numpy<2."""
    present = versions(packages)
    for package in _staying(packages, scope):
        for name, asked in package.requirements.items():
            is_range = asked.specifier and all(clause.operator[:2] != "==" for clause in asked.specifier)
            if is_range and name in present and name in _TORCH_NEEDS.split() and name not in STACK:
                with contextlib.suppress(InvalidVersion):
                    if asked.specifier.contains(present[name], prereleases=True):
                        yield f"{name}{asked.specifier}"
