"""The exception that says: this machine cannot do that, and the mode forbids a way round."""

import builtins
import contextlib
import functools
from typing import Any

from .record import Diagnosis
from .render import render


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


class PrecheckFailed(GuardError):
    """Raised by a pre-check in place of the step that would fail, for the guard around it to deal with."""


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


def wrapped_error(error: BaseException) -> BaseException | None:
    """The error inside one of Dynamo's or Inductor's wrappers."""
    inner = getattr(error, "inner_exception", None)
    return inner if isinstance(inner, BaseException) and inner is not error else None


def unwrapped(error: BaseException) -> BaseException:
    while inner := wrapped_error(error):
        error = inner
    return error


def detached(error: BaseException) -> BaseException:
    """A likeness of an error's root that can be kept: its frames and attributes would keep tensors alive."""
    error = unwrapped(error)
    kind: Any = type(error)
    likeness: BaseException = kind.__new__(kind)
    likeness.args = tuple(value if isinstance(value, (str, int)) else str(value) for value in error.args)
    vars(likeness).update({name: value for name, value in vars(error).items() if _is_plain(value)})
    with contextlib.suppress(Exception):
        if str(likeness) == str(error):
            return likeness
    return RuntimeError(f"{kind.__name__}: {error}")


def _is_plain(value: object) -> bool:
    if isinstance(value, (list, tuple)):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, (str, bytes, int, Diagnosis))
