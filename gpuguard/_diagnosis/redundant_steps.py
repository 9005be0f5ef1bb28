"""Leaving out of a general fix the steps that would change nothing in this environment."""

import os

from gpuguard._core.fixes import Install, Manual, Note, OneOf, SetVariable, Step, Steps, Uninstall, one_of
from gpuguard._machine.packages import installed_version


class WithTheGuard(Note):
    """What `gpuguard run` would do about a fault. A job that is guarded already need not be told."""


def without_redundant(steps: Steps) -> list[Step]:
    """Words that end in a colon go with the commands after them."""
    kept: list[Step] = []
    has_uninstalled = False
    for number, step in enumerate(steps):
        if useful := step if has_uninstalled and isinstance(step, Install) else _useful_part(step):
            kept.append(useful)
            has_uninstalled = has_uninstalled or isinstance(useful, Uninstall)
        elif not isinstance(step, Note) and (number + 1 == len(steps) or isinstance(steps[number + 1], Manual | Note)):
            while kept and isinstance(kept[-1], Manual | Note) and kept[-1].text.endswith(":"):
                kept.pop()
    return kept


def _useful_part(step: Step) -> Step | None:
    match step:
        case WithTheGuard():
            return None
        case Install(requirements) if not (step.reinstall or step.upgrade):
            return None if all(map(_is_met, requirements)) else step
        case Uninstall(packages):
            present = tuple(filter(installed_version, packages))
            return Uninstall(present) if present else None
        case SetVariable(name, value):
            return None if (os.environ.get(name) or None) == value else step
        case OneOf(options):
            left = one_of(*map(without_redundant, options))
            return left if left.options else None
    return step


def _is_met(text: str) -> bool:
    from packaging.requirements import Requirement  # slow to import, and a healthy doctor never gets here

    requirement = Requirement(text)
    version = installed_version(requirement.name)
    return version is not None and requirement.specifier.contains(version, prereleases=True)
