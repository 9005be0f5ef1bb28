"""Carrying out a proposal in the environment itself, so that it happens whole or not at all."""

import errno
import shutil
from collections.abc import Callable, Collection

from gpuguard._core.files import write_whole

from . import backup, installing
from .commands import Runner
from .edits import describe_edit
from .environment import Environment, versions
from .exclusion import INSTALLER_LOCK, interruptible, uninterrupted
from .installers import Uv
from .output import CannotChange, Output
from .proposal import Proposal
from .record import Record, new_folder, now
from .restoring import go_back


def carry_out(proposal: Proposal, environment: Environment, output: Output, check: Callable[[], None]) -> Record:
    """`check` raises to have the change taken back. After any failure, all is as it was."""
    scope = sorted(installing.scope_of(proposal))
    record = Record(new_folder(environment.records), now(), "started", versions(proposal.packages), scope)
    with interruptible():
        try:
            _save(record, proposal, environment, output)
        except BaseException as error:
            record.delete()
            if isinstance(error, OSError) and error.errno == errno.ENOSPC:
                raise CannotChange("there is no room for a backup") from error
            raise
        try:
            runner = Runner(output, environment.records / INSTALLER_LOCK, record.folder / "tmp", record.folder)
            runner.scratch.mkdir()
            _change(proposal, scope, runner)
            shutil.rmtree(runner.scratch, ignore_errors=True)
            check()
            with uninterrupted():
                finished = Record(**vars(record))  # if it cannot be written, the whole record is needed
                planned = {*proposal.installs, *proposal.removals}
                backup.keep_what_changed(finished, proposal.packages, environment.packages(), planned)
        except BaseException:
            with uninterrupted():
                output.say("Putting the environment back as it was")
                new = versions(environment.packages()).keys() - record.before.keys()
                go_back(record, environment, {*scope, *new}, output, is_watched=True)
            raise
    return finished


def _save(record: Record, proposal: Proposal, environment: Environment, output: Output) -> None:
    output.say("Saving the packages that may change")
    record.edits = {record.relative(path): describe_edit(path, text) for path, text in proposal.edits.items()}
    rewritten = [proposal.project.lock_file] if proposal.project else []
    rewritten += [environment.root / "conda-meta" / "history"] if proposal.conda_specifications else []
    backup.save(record, environment, proposal.packages, rewritten)
    record.write()


def _change(proposal: Proposal, scope: Collection[str], runner: Runner) -> None:
    installer = proposal.installer
    if proposal.project and isinstance(installer, Uv):
        for path, text in proposal.edits.items():
            write_whole(path, text.encode())
        runner.run("Locking the project", proposal.project.lock(installer.program, proposal.locked))
        proposal.project.check_lock(proposal.locked)
    if proposal.conda and (specifications := list(proposal.conda_specifications.values())):
        if markers := proposal.conda_removals:
            runner.run(f"Removing {' '.join(markers)} with conda", proposal.conda.remove_alone(markers))
            proposal.conda.changes(specifications)
        runner.run(f"Installing {' '.join(specifications)} with conda", proposal.conda.install(specifications))
    if installer is None:
        return
    if proposal.removals:
        runner.run(f"Uninstalling {' '.join(proposal.removals)}", installer.uninstall(proposal.removals))
    constraints = [
        *installing.held_versions(proposal.packages, scope),
        *installing.held_ranges(proposal.packages, scope),
    ]
    installing.install(installer, proposal.downloads, constraints, runner)
