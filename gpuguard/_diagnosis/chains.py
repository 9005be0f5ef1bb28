"""An exception and those behind it, as text that holds only what the tools said."""

import re
import subprocess
import traceback

from gpuguard._core.errors import wrapped_error
from gpuguard._machine.programs import decode

from .catalogue.places import INDUCTOR_FRAMES, TRITON_FRAMES
from .phrases import fold, search

_LONGEST_CHAIN = 32
_SHORTEST_QUOTATION = 16
_QUOTED_KERNEL = re.compile(r"at \d{1,5}:\d{1,4}:(?:.*\n){1,40}?[ \t]*\^[ \t]*$", re.MULTILINE)
_SOURCE_LINE = re.compile(r'^( *File ".{1,1000}", line \d+.*)\n {4}.*', re.MULTILINE)


def links(error: BaseException, *, through_any_quotation: bool = False) -> list[BaseException]:
    """The error and what led to it, outermost first.

    A handler that raises a RuntimeError or an ImportError with the caught one's words passes that error on. One that
    raises a type of its own choice has made it the program's, which may be explained but not absorbed.
    """
    chain = [error]
    while len(chain) < _LONGEST_CHAIN:
        last = chain[-1]
        behind = _behind(last)
        passes_on = through_any_quotation or type(last) in (RuntimeError, ImportError, ModuleNotFoundError)
        if behind is None and passes_on and _quoted(last, last.__context__):
            behind = last.__context__
        if behind is None or any(behind is link for link in chain):
            break
        chain.append(behind)
    return chain


def as_texts(chain: list[BaseException]) -> list[str]:
    """Each link like a traceback without source lines or notes, root cause first. Words count only where they began."""
    pairs = zip(chain, [*chain[1:], None], strict=True)
    return ["" if wrapped_error(link) else _link_as_text(link, behind) for link, behind in pairs][::-1]


def _quoted(error: BaseException, other: BaseException | None) -> str:
    words = _message(other) if other else ""
    return words if len(words) >= _SHORTEST_QUOTATION and words in _message(error) else ""


def _is_toolchain_file(path: str) -> bool:
    return bool(search((*TRITON_FRAMES, *INDUCTOR_FRAMES), fold(path)))


def _behind(error: BaseException) -> BaseException | None:
    for explicit in (wrapped_error(error), error.__cause__):
        if explicit is not None:
            return explicit
    # Any error raised inside any `except` block has a context. It is a cause only if the toolchain's own handler
    # turned the one into the other.
    context = error.__context__
    if context is None or context.__traceback__ is None or error.__traceback__ is None:
        return None
    handler = context.__traceback__.tb_frame
    *_, (raiser, _) = traceback.walk_tb(error.__traceback__)
    return context if raiser is handler and _is_toolchain_file(handler.f_code.co_filename) else None


def _link_as_text(error: BaseException, behind: BaseException | None) -> str:
    lines = ["Traceback (most recent call last):"]
    for frame, number in traceback.walk_tb(error.__traceback__):
        lines.append(f'  File "{frame.f_code.co_filename}", line {number}, in {frame.f_code.co_name}')
    message = _SOURCE_LINE.sub(r"\1", _QUOTED_KERNEL.sub("", _message(error).replace(_quoted(error, behind), "")))
    lines.append(f"{type(error).__name__}: {message}")
    if isinstance(error, subprocess.CalledProcessError):
        lines += [
            decode(said) if isinstance(said, bytes) else str(said) for said in (error.output, error.stderr) if said
        ]
    return "\n".join(lines)


def _message(error: BaseException) -> str:
    if type(error).__name__ == "CompileTimeAssertionFailure":  # the words are the kernel author's
        return ""
    try:
        return str(error)
    except Exception:
        return ""


def operator_library(error: BaseException) -> str | None:
    """The extension whose `torch.ops` operator raised this. No file in the traceback need name it."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not frames or frames[-1].f_globals.get("__name__") != "torch._ops":
        return None
    operator = getattr(frames[-1].f_locals.get("self"), "__dict__", {})
    library = str(operator.get("_qualified_op_name") or operator.get("_name") or "").partition("::")[0]
    return library if library not in ("", "aten", "prims") else None


def members(error: BaseException) -> tuple[BaseException, ...]:
    """The errors in an exception group, which Python 3.10 gets from a backport."""
    is_group = any(kind.__name__ == "BaseExceptionGroup" for kind in type(error).__mro__)
    return tuple(getattr(error, "exceptions", ())) if is_group else ()
