"""The exception that says: this machine cannot do that, and the mode forbids a way round."""

from __future__ import annotations

import builtins
import functools
from typing import Any

from ._diagnosis.record import Diagnosis
from ._diagnosis.render import render


class GuardError(RuntimeError):
    """An environment failure that gpuguard was told not to absorb, or cannot absorb without changing results."""

    __module__ = "gpuguard"

    def __init__(self, diagnosis: Diagnosis, message: str = "") -> None:
        BaseException.__init__(self, message or render(diagnosis))
        self.diagnosis = diagnosis

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return guard_error, (self.diagnosis, str(self), _builtin_base(type(self)))


def _builtin_base(kind: type[BaseException]) -> type:
    bases = [base for base in kind.__mro__ if getattr(builtins, base.__name__, None) is base]
    return next((base for base in bases if base is not RuntimeError), RuntimeError)


@functools.cache
def _error_class(base: type) -> type[GuardError]:
    if issubclass(GuardError, base):
        return GuardError
    return type("GuardError", (GuardError, base), {"__module__": "gpuguard"})


def guard_error(diagnosis: Diagnosis, message: str, replaces: type[BaseException] = RuntimeError) -> GuardError:
    """Make a GuardError that the user's `except` clause for the original built-in class still catches."""
    return _error_class(_builtin_base(replaces))(diagnosis, message)
