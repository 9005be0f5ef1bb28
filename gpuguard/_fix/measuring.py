"""Measuring what works, before a change and after it: the doctor's rules, its probes, and imports."""

import contextlib
import json
import os
from collections.abc import Collection, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpuguard._diagnosis.checks.findings import EVERY_FEATURE
from gpuguard._machine.children import child_variables, empty_caches, scratch_folder
from gpuguard._side_stack.process import CHOICE, NONE
from gpuguard._startup.inheritance import python_calling

from .commands import Command, Runner
from .measure_child import MARK, TORCHS_FEATURES
from .output import FixError, Output

_SECONDS = 900


@dataclass(frozen=True)
class Fault:
    diagnosis: dict[str, Any]
    text: str
    outcomes: dict[str, str]  # under the guard, by feature
    is_fixable: bool
    installs: list[str]  # the packages of its fix

    @property
    def is_error(self) -> bool:
        return bool(self.diagnosis["severity"] == "error")

    @property
    def package(self) -> str:
        """The one at fault, unless that is torch. A fault that stops only one package's row is that package's."""
        feature, *others = self.outcomes or [""]
        alone = "" if others or feature in (*TORCHS_FEATURES, EVERY_FEATURE) else feature
        return str(self.diagnosis["evidence"].get("package", alone)).lower().replace("_", "-")

    def __str__(self) -> str:
        return f"{self.diagnosis['code']}: {self.diagnosis['summary']}"


@dataclass(frozen=True)
class Trial:
    key: str  # as the child takes it
    package: str
    feature: str  # empty for an import
    error: str = ""

    @property
    def name(self) -> str:
        return self.key.split(":")[1] if self.feature else f"import {self.key}"

    def __str__(self) -> str:
        if self.error:
            return f"{self.name} fails: {self.error}"
        return f"{self.name}: right values on {self.key.rpartition(':')[2]}" if self.feature else f"{self.key} loads"


@dataclass(frozen=True)
class Measurement:
    faults: list[Fault]
    trials: dict[str, Trial]


@dataclass(frozen=True)
class Meter:
    output: Output
    side_stack: str = NONE  # the record of the one to measure under

    def survey(self, also: Collection[str] = ()) -> Measurement:
        """Without trying anything yet."""
        with self._runner() as runner:
            (answer,) = self._answers(runner, "survey", *also)
        trials = {key: Trial(key, *owner) for key, owner in answer["trials"].items()}
        return Measurement([Fault(**fault) for fault in answer["faults"]], trials)

    def attempt(self, title: str, trials: Sequence[Trial], hidden: Collection[str] = ()) -> dict[str, Trial]:
        """A failure counts only as the first trial of a process: an earlier import may have caused it."""
        self.output.say(title)
        done: list[Trial] = []
        with self._runner() as runner, runner.progress() as (_, say):
            while waiting := trials[len(done) :]:
                errors = self._errors(runner, waiting, hidden)
                for number, (trial, error) in enumerate(zip(waiting, errors, strict=False)):
                    if not (error and number):
                        done.append(replace(trial, error=error))
                        say(str(done[-1]))
                if done[0].key == "torch" and done[0].error:  # every other trial starts with that
                    done += (replace(trial, error=done[0].error) for trial in trials[len(done) :])
        return {trial.key: trial for trial in done}

    def _errors(self, runner: Runner, trials: Sequence[Trial], hidden: Collection[str]) -> Iterator[str]:
        """Up to the first failure. A broken library may also end its process, with any status."""
        error = ""
        try:
            for error in self._answers(runner, "attempt", " ".join(hidden), *(trial.key for trial in trials)):
                yield error
            ending = "The process ended."
        except FixError as crash:
            ending = str(crash)
        if not error:
            yield ending

    @contextlib.contextmanager
    def _runner(self) -> Iterator[Runner]:
        # In the system's own temporary folder, since Triton's paths are near Windows' limit already.
        with scratch_folder() as scratch:
            yield Runner(self.output, Path(scratch, "lock"), Path(scratch))

    def _answers(self, runner: Runner, function: str, *arguments: str) -> Generator[Any]:
        variables = {**child_variables(), **empty_caches(runner.scratch), CHOICE: self.side_stack}
        if entries := os.environ.get("PYTHONPATH"):
            variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, entries.split(os.pathsep)))
        child = python_calling("job", f"{__package__}.measure_child:{function}", *arguments)
        lines = runner.lines("The process", Command(child, variables, runner.scratch), _SECONDS)
        with contextlib.closing(lines):
            yield from (json.loads(line.removeprefix(MARK)) for line in lines if line.startswith(MARK))
