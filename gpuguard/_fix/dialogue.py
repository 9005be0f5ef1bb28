"""The command from start to end: look, show the plan, ask, act and say what came of it."""

import importlib
import itertools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpuguard import _side_stack
from gpuguard._core.record import Diagnosis, as_json
from gpuguard._core.render import render
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._doctor.predictions import find_faults, read_machine_and_packages
from gpuguard._machine.children import scratch_folder
from gpuguard._side_stack import stored
from gpuguard._side_stack.process import FIX, NONE

from . import aside, extensions, placement, record, side_store, steps, transaction, undoing
from .commands import Runner
from .conversation import Conversation
from .environment import files_under, own_versions, versions
from .exclusion import interruptible
from .measuring import Fault, Measurement, Meter
from .output import CannotChange, CheckFailed, FixError, Output
from .proposal import Proposal, Proposer, is_fixable
from .sources import Download
from .verdict import Check

FAILED, INTERRUPTED = 1, 130
_MOST_PLANS = 3  # each may download gigabytes


@dataclass
class Dialogue:
    talk: Conversation
    torch_index: str | None
    aside_because: str = ""  # empty: the environment itself may change
    is_quiet: bool = False  # where there is nothing that an install would fix
    wishes: extensions.Wishes = field(default_factory=extensions.Wishes)
    is_final: bool = False  # afterwards: another run would come to the same end
    _under_side_stack: Sequence[Fault] = ()  # the faults that the present one leaves
    _extensions: Sequence[Download] = ()

    def run(self, *, undoes: bool) -> int:
        talk = self.talk
        talk.output.learn_secrets(f"{self.torch_index} {self.wishes.index}")
        _side_stack.withdraw()
        os.environ.pop(FIX, None)
        try:
            with talk.locks:
                self._undo_or_fix(undoes)
                return 0
        except (FixError, OSError) as error:
            talk.document["error"] = str(error)
            talk.output.complain(str(error))
            return FAILED
        except KeyboardInterrupt:
            talk.document["error"] = "Interrupted."
            talk.output.complain("Interrupted.")
            return INTERRUPTED

    def _undo_or_fix(self, undoes: bool) -> None:
        talk, environment = self.talk, self.talk.environment
        if environment.records.exists() and not environment.refusal:
            talk.lock(environment.records)
        last = record.latest(environment.records)
        if last and last.is_cut_off:
            talk.output.say(f"The fix of {last.time} was cut off. To keep things as they are, delete {last.folder}.")
            if self.is_quiet:
                raise FixError("Run `gpuguard fix` first.")
            undoing.undo_in_place(talk, last, is_asked_for=undoes)
            if undoes or talk.is_dry_run:
                return
            importlib.invalidate_caches()
        if not undoes:
            self._fix()
        elif side_store.exists():  # no fix is made in place while there is one, so it is the last
            undoing.undo_aside(talk)
        elif last:
            talk.output.say(f"The last fix was on {last.time}.")
            undoing.undo_in_place(talk, last, is_asked_for=True)
        else:
            raise FixError("There is no fix to undo in this environment.")

    def _fix(self) -> None:
        talk, today = self.talk, self._meter_for_today()
        is_laid = today.side_stack != NONE
        faults = today.survey().faults if is_laid else []
        self._under_side_stack = [fault for fault in faults if fault.is_error or fault.is_fixable]
        if is_laid and (self.wishes.index or self.wishes.builds):
            raise FixError("An extension is for the environment's own torch, and a side stack lies over that.")
        if is_laid and not any(fault.is_fixable for fault in faults):
            self._end_without_install([(fault.diagnosis, fault.text) for fault in faults if fault.is_error])
            return
        machine = read_machine_and_packages()
        findings = find_faults(machine)
        scratch = Path(talk.locks.enter_context(scratch_folder()))
        self._extensions = () if is_laid else list(extensions.downloads(self.wishes, findings, machine, scratch))
        diagnoses, names = [finding.diagnosis for finding in findings], [each.name for each in self._extensions]
        fixable = [each for each in diagnoses if is_fixable(each) or extensions.is_cured_by(each, names)]
        others = [each for each in diagnoses if each.severity == "error" and each not in fixable]
        if is_laid and not fixable:
            talk.output.say("The side stack has a fault, and the environment's own packages have none.")
            undoing.undo_aside(talk)
            return
        if not (fixable or names):
            self._end_without_install([(as_json(each), render(each)) for each in others])
            return
        talk.document["diagnoses"] = [as_json(diagnosis) for diagnosis in (*fixable, *others)]
        if self.is_quiet and not is_laid:
            talk.output.say(f"[gpuguard] {stored.prefix()} needs a side stack.")
        if "torch" not in own_versions():
            talk.output.say(f"{stored.prefix()} has no torch. For another environment, pass --python PATH.")
        for summary in map(str, self._under_side_stack) if is_laid else (f"{d.code}: {d.summary}" for d in fixable):
            talk.output.say(summary)
        self.aside_because = self.aside_because or placement.before_planning(talk.environment)
        try:
            self._try_plans(machine, fixable, others, today)
        except CannotChange as reason:
            if self.aside_because:
                raise
            self.aside_because = str(reason).rstrip(".")
            self._try_plans(machine, fixable, others, today)

    def _meter_for_today(self) -> Meter:
        """What works today is measured as the environment's Pythons see it."""
        if side_store.exists():
            self.aside_because = self.aside_because or "this environment has a side stack already"
        if stack := side_store.current():
            reason = stored.why_stale(stack) or stored.why_needless(stack)
            state = f"has stepped aside, since {reason}; `gpuguard fix --undo` removes it" if reason else "is in use"
            if not self.is_quiet:
                self.talk.output.say(f"The side stack with {stored.summary(stack)} {state}.")
            if not reason:
                return Meter(self.talk.output, side_store.record_path())
        return Meter(self.talk.output)

    def _end_without_install(self, errors: Sequence[tuple[object, str]]) -> None:
        self.is_final, self.talk.document["diagnoses"] = True, [diagnosis for diagnosis, _ in errors]
        if not self.is_quiet:
            self.talk.output.say("\n".join(text for _, text in errors) or "The doctor finds nothing to fix.")
            if errors:
                raise FixError("No install fixes this. The steps above are yours to take.")

    def _try_plans(self, machine: MachineInfo, fixable: list[Diagnosis], others: list[Diagnosis], today: Meter) -> None:
        talk, before, failure = self.talk, None, None
        talk.output.say("Looking for the smallest change that fixes this")
        proposer = Proposer(talk.environment, machine, self.torch_index, aside=bool(self.aside_because))
        earlier_steps = list(talk.document["steps"])
        for proposal in itertools.islice(proposer.proposals(fixable, self._extensions), _MOST_PLANS):
            if today.side_stack != NONE and aside.is_laid_already(proposal):
                self.is_final = True
                talk.document["diagnoses"] = [fault.diagnosis for fault in self._under_side_stack]
                self._show_remaining(fault.text for fault in self._under_side_stack)
                raise FixError("The side stack already holds the best plan. Nothing has been changed.")
            if proposal.is_empty:
                # While torch runs, a start is not to be slowed by asking the same indexes again.
                self.is_final = proposer.has_heard_every_index and machine.usable_gpus == machine.gpus
                for diagnosis in (*fixable, *others):  # as text, its fix does not offer this command
                    talk.output.say(render(replace(diagnosis, fix=str(diagnosis.fix))))
                raise FixError(" ".join([*proposal.why_not_offered, "Nothing has been changed."]))
            talk.document["steps"] = list(earlier_steps)
            self._require_a_safe_place(proposal)
            self._show_plan(proposal, "The next plan" if failure else "The plan")
            if not talk.agrees("Go ahead?"):
                self._show_remaining(map(render, others))
                return
            talk.lock(Path(stored.home_in_store()) if self.aside_because else talk.environment.records)
            before = before or _measure(today, proposal)
            try:
                self._carry_out(Check(proposal, before), machine)
                return
            except CheckFailed as error:
                failure = error
                talk.output.say(str(error))
        self.is_final = True
        raise FixError(f"No plan has passed its check, and nothing has been changed. {failure}")

    def _require_a_safe_place(self, proposal: Proposal) -> None:
        if self.aside_because:
            return
        if reason := placement.for_plan(proposal, self.talk.environment):
            raise CannotChange(reason)

    def _show_plan(self, proposal: Proposal, title: str) -> None:
        talk, say = self.talk, self.talk.output.say
        talk.show(f"{title}, for a side stack:" if self.aside_because else f"{title}:", steps.steps_of_fix(proposal))
        if "torch" in proposal.installs:
            say("  with the Triton, CUDA libraries and other packages that this torch requires")
        if self.aside_because:
            talk.document["aside"] = {"because": self.aside_because, "folder": stored.home_in_store()}
            say(f"They go into {stored.home_in_store()}, ahead of the environment's own packages.")
            say(f"Those stay untouched, since {self.aside_because}.")
        elif room := placement.room_for_saving(proposal, talk.environment):
            say(f"On this disk, saving the present builds takes up to {room / 1e6:,.0f} MB.")
        talk.document["warnings"] = []
        talk.warn([*proposal.warnings, *proposal.why_not_offered])
        talk.document["passed_over"] = proposal.passed_over
        if talk.is_dry_run and proposal.passed_over:
            say("\n  ".join(["Passed over:", *proposal.passed_over]))

    def _carry_out(self, check: Check, machine: MachineInfo) -> None:
        talk, proposal, old = self.talk, check.proposal, own_versions()
        last = record.latest(talk.environment.records)
        if versions(talk.environment.packages()) != versions(proposal.packages) or (last and last.is_cut_off):
            raise FixError("The environment has changed since the plan was made. Run `gpuguard fix` again.")
        _make_wheels(proposal, talk.output)
        self._require_a_safe_place(proposal)  # a job may have started meanwhile
        if self.aside_because:
            stack = aside.carry_out(
                proposal, machine, self.aside_because, talk.output, lambda trial: check.run(Meter(talk.output, trial))
            )
            new = old | stack["packages"]
            reach = "for every Python of this environment that starts from now on"
            if not side_store.attach():
                reach = "under `gpuguard run` only, since this environment takes no start-up file"
            ending = f"The side stack holds {reach}. `gpuguard fix --undo` removes it."
        else:
            done = transaction.carry_out(proposal, talk.environment, talk.output, lambda: check.run(Meter(talk.output)))
            new, megabytes = own_versions(), sum(os.lstat(path).st_size for path in files_under(done.folder)) / 1e6
            ending = "`gpuguard fix --undo` goes back to the earlier builds.\n"
            ending += f"They take {megabytes:,.0f} MB in {done.folder}; delete that once you are content."
        told = {*proposal.losses, *proposal.remaining, *(proposal.project.names if proposal.project else ())}
        staying = [each for each in proposal.packages if each.name not in told and new.get(each.name) == each.version]
        talk.warn(steps.newly_broken_pins(staying, old, new).values())
        self._show_remaining([*(fault.text for fault in check.errors), *check.notes])
        self.is_final, talk.document["diagnoses"] = True, [fault.diagnosis for fault in check.errors]
        talk.output.say(f"{'The change is kept.' if check.unmet else 'Fixed.'} {ending}")
        talk.note_change()
        if check.unmet:
            raise FixError("\n  ".join(["This is not cured:", *check.unmet]))

    def _show_remaining(self, messages: Iterable[str]) -> None:
        if shown := list(messages):
            self.talk.output.say("\n".join(["This remains:", *shown]))


def _make_wheels(proposal: Proposal, output: Output) -> None:
    for download in proposal.downloads:
        if download.make and download.source and not os.path.exists(download.source.links):
            with scratch_folder() as scratch, interruptible():
                download.make(Runner(output, Path(scratch, "lock"), Path(scratch)))


def _measure(meter: Meter, proposal: Proposal) -> Measurement:
    survey = meter.survey(proposal.installs)
    return replace(survey, trials=meter.attempt("Measuring what works today", list(survey.trials.values())))
