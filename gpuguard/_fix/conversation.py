"""What a fix and an undo have in common: showing steps, asking, and the JSON document."""

import contextlib
import json
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import steps
from .environment import Environment, this_environment
from .exclusion import exclusively
from .output import FixError, Output

SCHEMA = 1


@dataclass
class Conversation:
    output: Output
    says_yes: bool = False
    is_dry_run: bool = False
    environment: Environment = field(default_factory=this_environment)
    document: dict[str, Any] = field(
        default_factory=lambda: {"schema": SCHEMA, "steps": [], "warnings": [], "diagnoses": [], "changed": False}
    )
    locks: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    _locked: set[Path] = field(default_factory=set)

    def lock(self, folder: Path) -> None:
        """Not before it is needed: a run that changes nothing leaves nothing behind."""
        if folder not in self._locked:
            self.locks.enter_context(exclusively(folder))
            self._locked.add(folder)

    def show(self, title: str, plan: Iterable[steps.PlanStep]) -> None:
        self.document["steps"] += (shown := list(plan))
        self.output.say("\n".join([title, *map(steps.describe_step, shown)]))

    def warn(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            self.document["warnings"].append(warning)
            self.output.say(f"Warning: {warning}")

    def agrees(self, question: str) -> bool:
        """False for a dry run. A refusal is a failure, so that a script does not go on as if all were fixed."""
        if self.is_dry_run or self.says_yes:
            return not self.is_dry_run
        if _is_in_notebook():
            raise FixError("Nothing has been changed: a notebook's cell cannot answer. Pass --yes to go ahead.")
        if sys.stdin is None or not sys.stdin.isatty():  # on Windows NUL counts as one, and gives an empty answer
            raise FixError("Nothing has been changed: there is no terminal to ask on. Pass --yes to go ahead.")
        print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise FixError("Nothing has been changed.")
        return True

    def note_change(self) -> None:
        self.document["changed"] = True
        if _is_in_notebook():
            self.output.say("Restart the kernel: it keeps the packages that it has already imported.")

    def as_json_text(self) -> str:
        def clean(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: clean(each) for key, each in value.items()}
            if isinstance(value, list):
                return [clean(each) for each in value]
            return self.output.clean(value) if isinstance(value, str) else value

        return json.dumps(clean(self.document), indent=2)


def _is_in_notebook() -> bool:
    """A kernel runs `!gpuguard fix` on a terminal in which nobody can type. It passes these variables on."""
    return bool({"JPY_PARENT_PID", "JPY_SESSION_NAME"} & os.environ.keys()) or "_inline" in os.getenv("MPLBACKEND", "")
