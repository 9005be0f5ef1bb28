"""Whether a change has done what its plan promised: the fault is gone, and nothing that worked has stopped."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from gpuguard._diagnosis.checks.findings import EVERY_FEATURE

from .measuring import Fault, Measurement, Meter, Trial
from .output import CheckFailed
from .proposal import Proposal

_ABSORBED = ("works", "repaired", "falls back")
_PATH = re.compile(r"\S*[/\\].*")


@dataclass
class Check:
    proposal: Proposal
    before: Measurement
    errors: list[Fault] = field(default_factory=list)  # the doctor's, afterwards
    unmet: list[str] = field(default_factory=list)  # why the change, which is kept, is not a whole fix
    notes: list[str] = field(default_factory=list)  # what else does not work

    def run(self, meter: Meter) -> None:
        """Raise CheckFailed if the change must be taken back."""
        after = meter.survey(self.proposal.installs)
        self.errors = [fault for fault in after.faults if fault.is_error]
        self._judge_faults(after)
        trials = meter.attempt("Checking the result in fresh processes", list(self._to_try(after).values()))
        trials |= self._without_the_losses(meter, trials)
        self._require_signs_of_cure(trials)
        for trial in trials.values():
            if trial.error:
                self._judge_failure(trial)

    @property
    def _named(self) -> set[str]:
        return {*self.proposal.losses, *self.proposal.remaining}

    def _to_try(self, after: Measurement) -> dict[str, Trial]:
        """Also what has vanished. A package that was replaced may name its modules differently."""
        installs, removed = self.proposal.installs, {*self.proposal.removals} - {*self.proposal.installs}
        earlier = {
            key: trial
            for key, trial in self.before.trials.items()
            if not trial.error and trial.package not in removed and (trial.feature or trial.package not in installs)
        }
        return after.trials | earlier

    def _judge_faults(self, after: Measurement) -> None:
        installs = set(self.proposal.installs)
        for fault in after.faults:
            is_named = fault.package in self._named or bool(fault.installs and self._named >= set(fault.installs))
            stops_torch = fault.is_error and "torch" in installs and _affects(fault, "eager")
            stays = fault.is_error and fault.package in self.proposal.extensions
            if stays or stops_torch or (fault.is_error and installs & set(fault.installs) and not is_named):
                raise CheckFailed(f"The doctor still finds {fault}")
            is_absorbed = bool(fault.outcomes) and all(outcome in _ABSORBED for outcome in fault.outcomes.values())
            is_accepted = fault.package in self.proposal.losses or (is_named and is_absorbed)
            is_due = fault.is_error or (installs & set(fault.installs) and not is_named)  # a warning, if it was the aim
            if is_due and fault.is_fixable and not is_accepted and self._is_our_concern(fault, after):
                self.unmet.append(str(fault))

    def _is_our_concern(self, fault: Fault, after: Measurement) -> bool:
        """Not a package that is merely absent, and that only the cure has made useful, as Triton is to a CUDA build."""
        was_there = any(each.diagnosis["code"] == fault.diagnosis["code"] for each in self.before.faults)
        present = {trial.package for trial in after.trials.values() if not trial.feature}
        return was_there or bool(fault.package) or not present.isdisjoint(fault.installs)

    def _without_the_losses(self, meter: Meter, trials: dict[str, Trial]) -> dict[str, Trial]:
        """Some packages import another wherever they find it, so they would fall with it."""
        failed = [trial for trial in trials.values() if trial.error]
        lost = [trial for trial in failed if trial.package in self.proposal.losses and not trial.feature]
        others = [trial for trial in failed if trial.package not in self._named and self._worked(trial)]
        if not (lost and others):
            return {}
        names = " and ".join(sorted({trial.package for trial in lost}))
        again = meter.attempt(f"Checking once more without {names}", others, {t.key.partition(".")[0] for t in lost})
        if rescued := [trial.name for trial in again.values() if not trial.error]:
            self.unmet.append(f"Until {names} is rebuilt or uninstalled, this fails unguarded: {', '.join(rescued)}")
        return again

    def _require_signs_of_cure(self, trials: dict[str, Trial]) -> None:
        """Of what failed through a fault that the plan is for, something must work now."""
        for fault in self.before.faults:
            if set(fault.installs) & set(self.proposal.installs) and fault.package not in self._named:
                signs = [trials[each.key] for each in self._failed_through(fault) if each.key in trials]
                signs = [trial for trial in signs if not (trial.error and self._is_explained(trial))]
                if signs and all(trial.error for trial in signs):
                    raise CheckFailed(f"The fault remains: {signs[0]}")

    def _failed_through(self, fault: Fault) -> Iterator[Trial]:
        features = ["eager"] if EVERY_FEATURE in fault.outcomes else fault.outcomes
        for trial in self.before.trials.values():
            is_its_module = trial.package == fault.package and trial.package not in self.proposal.installs
            if trial.error and (trial.feature in features if trial.feature else is_its_module):
                yield trial

    def _judge_failure(self, trial: Trial) -> None:
        earlier = self.before.trials.get(trial.key)
        is_new_failure = not (earlier and _is_alike(earlier, trial))
        is_whole_package = not trial.feature and "." not in trial.key
        # Otherwise the cure has only uncovered its failure. A new torch brings its Triton.
        is_replaced = trial.package in self.proposal.installs or (
            trial.package == "triton" and "torch" in self.proposal.installs
        )
        is_needed = is_replaced and (is_whole_package or trial.feature == "eager")
        # A sound package may have compiled modules that load only once it has prepared for them.
        is_optional = not (trial.feature or is_whole_package or is_new_failure)
        if trial.package in self.proposal.losses and trial.package != "torch":
            (self.unmet if is_needed else self.notes).append(f"{trial} (the plan named {trial.package} as a loss)")
        elif self._worked(trial):
            raise CheckFailed(f"What worked before has stopped: {trial}")
        elif is_needed and (trial.package == "torch" or trial.package not in self._named):
            raise CheckFailed(f"The new build does not work: {trial}")
        elif is_needed or (is_new_failure and is_replaced and trial.feature and not self._is_explained(trial)):
            self.unmet.append(str(trial))
        elif not (is_optional or self._is_explained(trial)):
            self.notes.append(f"{trial} (it did not work before either)")

    def _worked(self, trial: Trial) -> bool:
        return trial.key in self.before.trials and not self.before.trials[trial.key].error

    def _is_explained(self, trial: Trial) -> bool:
        """By an error that is shown as remaining, such as Triton's without a compiler."""
        return any(_affects(fault, trial.feature) for fault in self.errors if trial.feature)


def _affects(fault: Fault, feature: str) -> bool:
    return feature in fault.outcomes or EVERY_FEATURE in fault.outcomes


def _is_alike(earlier: Trial, later: Trial) -> bool:
    """The change has had no bearing on it."""
    return _PATH.sub("", earlier.error) == _PATH.sub("", later.error)
