"""A plan as the user sees it: the steps of the JSON document, and a line for each."""

import difflib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from packaging.requirements import Requirement

from gpuguard._compat.companions import STACK

from .environment import CONDA, Package, own_versions, versions
from .proposal import Proposal
from .record import Record

PlanStep = dict[str, Any]


def steps_of_fix(proposal: Proposal) -> Iterator[PlanStep]:
    installed = own_versions() | versions(proposal.packages)
    for path, text in proposal.edits.items():
        old, new = path.read_bytes().decode().splitlines(), text.splitlines()
        yield {"action": "edit", "path": str(path), "lines": [d for d in difflib.ndiff(old, new) if d[0] in "+-"]}
    if proposal.project:
        yield {"action": "lock", "path": str(proposal.project.lock_file)}
    for name in proposal.removals:
        if name not in proposal.installs:
            yield {"action": "uninstall", "package": name, "installed": installed[name]}
    for name in proposal.conda_removals:
        yield {"action": "uninstall", "package": name, "installed": installed[CONDA + name]}
    for name, specification in proposal.conda_specifications.items():
        version = specification.partition("=")[2]
        yield _install(name, installed.get(name), version, "conda", "the configured channels")
    for download in proposal.downloads:
        source = download.source.url if download.source else "the configured index"
        manager = proposal.installer.name if proposal.installer else ""
        yield _install(download.name, installed.get(download.name), download.version, manager, source)


def _install(name: str, installed: str | None, version: str, manager: str, source: str) -> PlanStep:
    step = {"action": "install", "package": name, "installed": installed, "version": version}
    return {**step, "manager": manager, "source": source}


def steps_of_undo(record: Record, packages: Sequence[Package], scope: Collection[str]) -> Iterator[PlanStep]:
    now = versions(packages)
    for name in sorted(scope):
        before, label = record.before.get(name), name.removeprefix(CONDA)
        if before is None and name in now:
            yield {"action": "uninstall", "package": label, "installed": now[name]}
        elif before and (record.state == "done" or name in STACK or now.get(name) != before):
            yield {"action": "restore", "package": label, "installed": now.get(name), "version": before}
    for path in record.edits:
        yield {"action": "restore", "path": record.absolute(path)}


def describe_step(step: PlanStep) -> str:
    if "path" in step:
        return "\n      ".join([f"  {step['action']} {step['path']}", *step.get("lines", ())])
    if step["action"] == "uninstall":
        return f"  uninstall {step['package']} {step['installed']}"
    old = f" in the place of {step['installed']}" if step["installed"] else ""
    old = " again" if step["installed"] == step["version"] else old
    source = f", from {step['source']}" if "source" in step else ""
    return f"  {step['action']} {step['package']} {step['version']}{old}{source}"


def newly_broken_pins(staying: Sequence[Package], old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str]:
    """For each of these packages, the requirement that the old versions meet and the new ones do not."""

    def is_met(name: str, asked: Requirement, present: Mapping[str, str]) -> bool:
        return name in present and any(asked.specifier.filter([present[name]], True))

    return {
        package.name: f"{package.name} requires {name}{asked.specifier}, which is left "
        + (f"at {new[name]}." if name in new else "uninstalled.")
        for package in staying
        for name, asked in package.requirements.items()
        if old.get(name) != new.get(name) and is_met(name, asked, old) and not is_met(name, asked, new)
    }
