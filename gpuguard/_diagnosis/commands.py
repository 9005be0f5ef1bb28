"""Commands that the user can paste into their own shell."""

import itertools
import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from gpuguard._core.fixes import Fix, Manual, Note, OneOf, PackageChange, Run, SetVariable, Step, Steps
from gpuguard._machine.manager import Manager, read_manager
from gpuguard._machine.python_origin import PythonOrigin, read_python_origin
from gpuguard._startup.inheritance import is_borrowed

from .managers import in_managers_words

Dialect = Literal["posix", "cmd", "powershell"]
Advice = Sequence[Step | str]  # a string is a step by hand

_PLAIN_ON_WINDOWS = re.compile(r"[\w+=:./\\-]+")
_POWERSHELL_QUOTES = re.compile("['\u2018-\u201b]")
_EXPANDED_BY_CMD = re.compile("[%!]")
_NEW_ENVIRONMENT = "gpu-env"


@dataclass(frozen=True)
class Shell:
    """Where a command will be typed, and which Python it is for."""

    dialect: Dialect
    python: str = "python"
    manager: Manager = field(default_factory=Manager)
    origin: PythonOrigin = field(default_factory=PythonOrigin)

    @property
    def is_windows(self) -> bool:
        return self.dialect != "posix"

    def fix(self, *advice: Step | str, is_exact: bool = True) -> Fix:
        """The steps as `Diagnosis.fix` shows them, a line each."""
        steps = [Manual(step) if isinstance(step, str) else step for step in advice]
        text = "\n".join(line for line, _ in self.lines(steps))
        return Fix(self.aimed(text), steps, is_exact, self.aimed("`gpuguard fix")[1:])

    def aimed(self, text: str) -> str:
        """With gpuguard's own commands aimed at this Python, where the user's `gpuguard` is another environment's."""
        option = f" --python {self.quote(self.python)}" if is_borrowed() else ""
        return re.sub(r"`gpuguard (fix|doctor)\b(?! --python)", lambda command: command[0] + option, text)

    def lines(self, steps: Steps) -> Iterator[tuple[str, bool]]:
        """Each line of a fix, and whether it is a command."""
        for is_change, run in itertools.groupby(steps, lambda step: isinstance(step, PackageChange)):
            group = list(run)
            changes = [step for step in group if isinstance(step, PackageChange)]
            yield from self._lines(list(in_managers_words(changes, self.manager)) if is_change else group)

    def _lines(self, steps: Steps) -> Iterator[tuple[str, bool]]:
        if self.manager.kind == "external" and any(isinstance(s, Run) and s.arguments[0] == "pip" for s in steps):
            yield "This Python is externally managed. Lay an environment over it, and start the job there:", False
            yield self.command(self.python, "-m", "venv", "--system-site-packages", _NEW_ENVIRONMENT), True
            python = rf"{_NEW_ENVIRONMENT}\Scripts\python.exe" if self.is_windows else f"{_NEW_ENVIRONMENT}/bin/python"
            yield from replace(self, python=python, manager=Manager()).lines(steps)
            return
        for step in steps:
            match step:
                case Manual(text) | Note(text):
                    yield text, False
                case SetVariable(name, value):
                    yield self.set_variable(name, value), True
                case Run((program, *arguments)):
                    yield self.pip(*arguments) if program == "pip" else self.command(program, *arguments), True
                case OneOf(options):
                    for number, option in enumerate(options):
                        if number and not isinstance(option[0], Manual | Note):
                            yield "Or:", False
                        yield from self.lines(option)

    def quote(self, text: str) -> str:
        if not self.is_windows:
            return shlex.quote(text)
        if _PLAIN_ON_WINDOWS.fullmatch(text):
            return text
        if self.dialect == "powershell":
            return _powershell_string(text)
        # Programs read 2n backslashes before a quote as n. cmd expands % and ! even inside quotes, and ^ works
        # only outside them.
        text = re.sub(r'(\\+)(?=["%!]|$)', r"\1\1", text).replace('"', '""')
        return '"' + _EXPANDED_BY_CMD.sub(r'"^\g<0>"', text) + '"'

    def command(self, program: str, *arguments: str) -> str:
        line = " ".join(map(self.quote, (program, *arguments)))
        # PowerShell takes a quoted first word for a value, not a program.
        return f"& {line}" if self.dialect == "powershell" and line.startswith("'") else line

    def pip(self, action: str, *arguments: str) -> str:
        kind = self.manager.kind
        if kind != "uv" and (self.manager.has_pip or kind == "pip"):
            return self.command(self.python, "-m", "pip", action, *arguments)
        kept = (argument for argument in arguments if argument not in ("-y", "--yes"))  # uv never asks
        uv = ("pixi", "exec", "uv") if kind == "pixi" else ("uv",)
        return self.command(*uv, "pip", action, "--python", self.python, *kept)

    def set_variable(self, name: str, value: str | None) -> str:
        if value is None:  # on Windows an empty value removes the variable
            return self.set_variable(name, "") if self.is_windows else f"unset {name}"
        if self.dialect == "posix":
            return f"export {name}={shlex.quote(value)}"
        if self.dialect == "powershell":
            variable = f"$env:{name}" if name.isidentifier() else f"${{env:{name}}}"
            return f"{variable} = {_powershell_string(value)}"
        if re.search('[%!"]', value):
            return f"set {name}=" + re.sub(r'[%!"^&|<>()]', r"^\g<0>", value)
        return f'set "{name}={value}"'


def _powershell_string(text: str) -> str:
    return "'" + _POWERSHELL_QUOTES.sub(r"\g<0>\g<0>", text) + "'"


def this_shell() -> Shell:
    """The shell that started this process, as far as the environment shows, and this interpreter."""
    dialect: Dialect = "posix"
    if sys.platform == "win32":
        dialect = "cmd" if "PROMPT" in os.environ else "powershell"  # only cmd exports its prompt
    return Shell(dialect, sys.executable or "python", read_manager(), read_python_origin())
