"""`gpuguard fix --undo`, and finishing a run that was cut off."""

import contextlib
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from gpuguard._compat.companions import STACK
from gpuguard._machine.dependents import torch_dependents
from gpuguard._side_stack import stored

from . import side_store, steps
from .backup import CUDA_LIBRARIES
from .conversation import Conversation
from .environment import Package, versions, with_dependencies
from .output import FixError
from .placement import jobs_using
from .record import Record
from .restoring import go_back


def undo_in_place(talk: Conversation, record: Record, *, is_asked_for: bool) -> None:
    environment, packages = talk.environment, talk.environment.packages()
    if environment.refusal:
        raise FixError(f"The fix cannot be undone, since {environment.refusal}.")
    scope = _scope_after_a_kill(record, packages) if record.state == "started" else _scope_of_undo(record, packages)
    if record.last_change() is None and not is_asked_for:
        problem = "Its record does not tell its work from later installs."
        raise FixError(f"{problem} `gpuguard fix --undo` restores the environment, and keeps all that it displaces.")
    for package in _changed_since(record, packages, scope):
        problem = f"{package.name} has changed since the fix, to {package.version}, and an undo would lose that build."
        raise FixError(f"{problem} Uninstall it and undo again, or delete {record.folder} to keep things as they are.")
    if not record.is_cut_off and not all(os.path.lexists(record.saved(number)) for number in record.files.values()):
        raise FixError(f"Saved files have gone from {record.folder}, so that fix cannot be undone. Delete the folder.")
    talk.show("To restore the environment:", steps.steps_of_undo(record, packages, scope))
    talk.warn(_later_packages_broken(record, packages, scope))
    if talk.agrees("Restore it?"):
        if users := jobs_using(packages, scope):
            raise FixError(f"The environment is in use by {users}, which an undo would break. End that first.")
        record.begin_undo()
        if go_back(record, environment, scope, talk.output):
            talk.output.say("The packages of that fix are as they were before it.")
        talk.note_change()


def _scope_of_undo(record: Record, packages: Sequence[Package]) -> set[str]:
    """All that the fix changed, but for a library that it added and that a later package has come to need."""
    later = [package for package in packages if package.name not in (*record.before, *record.scope)]
    added = (name for name in record.scope if name not in record.before and name not in STACK)
    needed = {name for name in added if any(name in package.requirements for package in later)}
    return set(record.scope) - {name for name in needed if not name.startswith("nvidia-")}


def _scope_after_a_kill(record: Record, packages: Sequence[Package]) -> set[str]:
    """The user may have installed more since. Of the new packages, only those that came with the fix are its own."""
    new = [package for package in packages if package.name not in record.before]
    if (last_change := record.last_change()) is not None:
        return {*record.scope, *(package.name for package in new if package.installed_at <= last_change)}
    needed = with_dependencies(record.scope, packages)
    return {*record.scope, *(each.name for each in new if each.name in needed or each.name.startswith(CUDA_LIBRARIES))}


def _changed_since(record: Record, packages: Sequence[Package], scope: Collection[str]) -> Iterator[Package]:
    """Whole packages that are neither the earlier build nor the fix's."""
    last_change = record.last_change()
    for package in packages:
        is_whole = package.files or package.listing.parent.suffix == ".egg-info"
        if package.name in scope and is_whole and package.version != record.before.get(package.name):
            if record.state == "done":
                is_the_fixes = package.version == record.after.get(package.name)
            else:
                is_the_fixes = last_change is None or package.installed_at <= last_change
            if not is_the_fixes:
                yield package


def _later_packages_broken(record: Record, packages: Sequence[Package], scope: Collection[str]) -> Iterator[str]:
    now = versions(packages)
    later = [each for each in packages if each.name not in scope and each.version != record.before.get(each.name)]
    restored = {name: now[name] for name in now.keys() - scope}
    restored |= {name: record.before[name] for name in record.before.keys() & scope}
    pins = steps.newly_broken_pins(later, now, restored)
    yield from pins.values()
    if later and now.get("torch") != restored.get("torch"):
        compiled = {name for name, dependent in torch_dependents().items() if dependent.libraries}
        for name in sorted(compiled & versions(later).keys() - pins.keys()):
            yield f"{name} came after the fix and is compiled against torch, so it may stop loading."


def undo_aside(talk: Conversation) -> None:
    home, listed = Path(stored.home()), {}
    with contextlib.suppress(FixError, OSError):  # one that cannot be read can still be removed
        stack = side_store.current()
        listed = {name: stack["packages"][name] for name in stack["requests"]} if stack else {}
    plan = [{"action": "uninstall", "package": name, "installed": version} for name, version in listed.items()]
    talk.document["aside"] = {"folder": str(home)}
    talk.show(f"To remove the side stack in {home}:", plan)
    if talk.agrees("Remove it?"):
        if home.exists():
            talk.lock(home)
        in_use = side_store.remove(home)
        talk.output.say("The side stack is removed. Every Python that starts now has the environment's own packages.")
        for folder in in_use:
            talk.output.say(f"A running program still uses {folder}; delete that once it has ended.")
        talk.note_change()
