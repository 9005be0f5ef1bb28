"""Installs and uninstalls in the words of the tool that manages the environment, so that it does not take them back."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpuguard._compat.toolkits import cuda_of
from gpuguard._core.fixes import Install, Note, PackageChange, Run
from gpuguard._machine.inventory import name_in
from gpuguard._machine.manager import Manager, conda_name


def in_managers_words(changes: Sequence[PackageChange], manager: Manager) -> Iterator[Run | Note]:
    """The program "pip" stands for the environment's own installer."""
    specifications, others = _split_off_condas(changes, manager)
    if manager.kind == "uv project":
        yield from _for_project("uv", "--project", "sync", others, manager)
    elif manager.kind == "pixi":
        place = ("--manifest-path", str(manager.folder)) if manager.folder else ()
        yield from [Run(("pixi", "add", *place, "--frozen", *specifications))] if specifications else ()
        yield from _for_project("pixi", "--manifest-path", "install", others, manager)
    else:
        if specifications:
            yield Run(
                ("conda", "install", "--prefix", str(manager.folder), "--channel", "conda-forge", *specifications)
            )
        for change in others:
            if not isinstance(change, Install) and (condas := sorted(manager.by_conda.intersection(change.packages))):
                yield Run(("conda", "remove", "--prefix", str(manager.folder), "--force", *map(conda_name, condas)))
                change = replace(change, packages=tuple(name for name in change.packages if name not in condas))
            if isinstance(change, Install) or change.packages:
                yield Run(("pip", *change.arguments))
        if manager.kind in ("poetry", "pdm"):
            yield Note(f"Pin the same in pyproject.toml, or the next `{manager.kind} install` takes this back.")


def _split_off_condas(changes: Sequence[PackageChange], manager: Manager) -> tuple[list[str], list[PackageChange]]:
    """pip would write over the files of a conda package."""
    specifications: list[str] = []
    others: list[PackageChange] = []
    for change in changes:
        if not isinstance(change, Install):
            others.append(change)
            continue
        condas = [each for each in change.requirements if name_in(each) in manager.by_conda]
        specifications += (specification for each in condas for specification in _conda_specifications(each))
        if rest := tuple(each for each in change.requirements if each not in condas):
            others.append(replace(change, requirements=rest, no_deps=change.no_deps or bool(condas)))
    return specifications, others


def _conda_specifications(requirement: str) -> list[str]:
    name, cuda = name_in(requirement), cuda_of(requirement)
    specification = conda_name(name) + re.sub("^==", "=", requirement[len(name) :].partition("+")[0])
    if name == "torch" and cuda:
        return [f"{specification}=cuda*", f"cuda-version>={cuda},<{cuda.major + 1}"]
    return [specification]


def _for_project(
    program: str, place_option: str, finish: str, changes: Sequence[PackageChange], manager: Manager
) -> Iterator[Run]:
    """The pins are edited first and solved together: one by one, each would conflict with the old ones."""
    place = (place_option, str(manager.folder)) if manager.folder else ()
    options = (*place, "--frozen", *(["--pypi"] if program == "pixi" else []))
    added = {name_in(each) for change in changes if isinstance(change, Install) for each in change.requirements}
    again: list[str] = []
    for change in changes:
        if isinstance(change, Install):
            label = f"pytorch-{change.index.rpartition('/')[2]}=" if change.index and program == "uv" else ""
            index = ("--index", label + change.index) if change.index else ()
            again += map(name_in, change.requirements) if change.reinstall else ()
            yield Run((program, "add", *options, *change.requirements, *index))
        else:
            again += (name for name in change.packages if name in added)
            if gone := [name for name in change.packages if name not in added]:
                yield Run((program, "remove", *options, *gone))
    if program == "pixi" and again:
        yield Run((program, "reinstall", *place, *again))
    else:
        yield Run((program, finish, *place, *(f"--reinstall-package={name}" for name in again)))
