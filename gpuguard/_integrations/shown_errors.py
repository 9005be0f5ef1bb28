"""An environment failure that an application catches and then formats or logs carries its diagnosis.

Python's `traceback` serves logging, multiprocessing and its pools, and most applications' own pages.
"""

import functools
import logging
import re
import sys
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any

from gpuguard._core import journal, ladder, policy
from gpuguard._core.containment import contained
from gpuguard._core.parameters import Parameter
from gpuguard._core.patches import Patches
from gpuguard._core.render import encodable, printable, render
from gpuguard._packages import COMPANIONS

from .tracebacks import SITE, is_in_a_hook, unshown

_GO_BETWEENS = ("traceback", "logging", __name__)
_PYTHONS_OWN_PRINTER = "_print_exception_bltin"  # of errors that Python ignores, as in a __del__
# torch and its companions format errors for their own records, and to raise them again in another form.
_NOT_FOR_PEOPLE = re.compile(rf"(gpuguard|{'|'.join(COMPANIONS)})\.|torch\.(?!multiprocessing|distributed\.elastic)")
# Reading the catalogue takes a tenth of a second, which a job that logs its ordinary errors must not pay.
_MAY_BE_OURS = re.compile(
    r"cuda|gpu|cudnn|cublas|nccl|nvml|nvidia|nvcc|ptx|triton|inductor|kernel|compil|torch|attention|winerror|\.so\b",
    re.I,
)


def patch_traceback(module: ModuleType, patches: Patches) -> None:
    patches.wrap(module, "format_exception", _formatting)
    patches.wrap(module, "print_exception", _printing)


def patch_logging(module: ModuleType, patches: Patches) -> None:
    patches.wrap(module.Logger, "callHandlers", _logging)


def addition(error: object, shown: Callable[[], str], *, is_event: bool = True) -> str:
    """What is to follow the text that shows this error. A diagnosis that is shown is an event."""
    with contained(SITE, "explaining a caught error"):
        if not (isinstance(error, Exception) and policy.mode() != "off" and _may_be_ours(error)):
            return ""
        notes, diagnoses = unshown(error, shown)
        if diagnoses and is_event:
            journal.record(diagnoses[0], SITE, "raised", "", "", None, is_said=True)
        return "\n".join([*notes, *map(render, diagnoses)])
    return ""


def _may_be_ours(error: BaseException) -> bool:
    def words(link: BaseException) -> str:
        modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(link.__traceback__)]
        return " ".join([*modules, *traceback.format_exception_only(link)])

    links = filter(None, (error, error.__cause__, error.__context__))
    return any(isinstance(link, ImportError | NameError) or _MAY_BE_OURS.search(words(link)) for link in links)


def _shower() -> str:
    """The module that shows the error. Empty: nobody is meant to read it, or the diagnosis follows anyway."""
    for frame, _ in () if is_in_a_hook.get() else traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == _PYTHONS_OWN_PRINTER:
            break
        if (module := str(frame.f_globals.get("__name__"))) not in _GO_BETWEENS:
            return "" if _NOT_FOR_PEOPLE.match(module) else module
    return ""


def _is_being_imported(module: str) -> bool:
    """A library then tries one way after another, and keeps the errors' texts for the case that all fail."""
    package = sys.modules.get(module.partition(".")[0])
    return bool(getattr(getattr(package, "__spec__", None), "_initializing", False))


def _error_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """Either the error alone is given, or its type, itself and its traceback."""
    return next((each for each in (*args[:2], kwargs.get("value")) if isinstance(each, BaseException)), None)


def _formatting(format_exception: Callable[..., list[str]]) -> Callable[..., list[str]]:
    @functools.wraps(format_exception)
    def formatting(*args: Any, **kwargs: Any) -> list[str]:
        lines = format_exception(*args, **kwargs)
        error, shower = _error_in(args, kwargs), _shower()
        text = shower and addition(error, lambda: "".join(lines), is_event=not _is_being_imported(shower))
        return [*lines, f"{text}\n"] if text else lines

    return formatting


def _printing(print_exception: Callable[..., None]) -> Callable[..., None]:
    destination = Parameter(print_exception, "file", 4)

    @functools.wraps(print_exception)
    def printing(*args: Any, **kwargs: Any) -> None:
        print_exception(*args, **kwargs)
        error: Any = _error_in(args, kwargs)
        if _shower() and (text := addition(error, lambda: _as_python_shows(error))):
            file = destination.value(args, kwargs) or sys.stderr
            print(encodable(text, file), file=file)

    return printing


def _as_python_shows(error: BaseException) -> str:
    return "".join(traceback.TracebackException.from_exception(error).format())


def _logging(call_handlers: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(call_handlers)
    def calling(*args: Any, **kwargs: Any) -> None:
        if (error := sys.exc_info()[1]) and args[1:] and args[1].levelno >= logging.ERROR:
            _name_the_cause(args[1], error)
        call_handlers(*args, **kwargs)

    return calling


def _name_the_cause(record: logging.LogRecord, error: BaseException) -> None:
    """For a record that quotes the error without its traceback. One line: the traceback may be logged next."""
    try:
        message, own = record.getMessage(), str(error)
    except Exception:  # logging reports a record that cannot be formatted
        return
    is_quoted = own and own in message and not record.exc_info and "[gpuguard]" not in message
    if is_quoted and not ladder.is_diagnosed(error) and _shower() and (text := addition(error, str)):
        line = printable(text.partition("\n")[0])
        code = line.split()[1].rstrip(":")
        record.msg, record.args = f"{message}\n{line} `gpuguard explain {code}` has the fix.", ()
