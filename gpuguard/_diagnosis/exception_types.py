"""Whether an exception is of a type that the real tool raises, or merely quotes the tool's words."""

import builtins
import re
import sys
import traceback
from types import FrameType

from . import messages
from .catalogue import CAUSES
from .catalogue.packages import LIBRARIES

# Any cause can arrive as one of these. A cause's `raised_as` adds its own.
_ALWAYS = frozenset({"RuntimeError", "ImportError", "OSError", "SubprocessError", "Warning"})
# Python raises these about a program's data, and quotes the data.
_ABOUT_DATA = frozenset({"ValueError", "KeyError", "IndexError", "TypeError"})
_GENERATED = ("torch._inductor.runtime.compile_tasks.", "torch._inductor.codecache.")
_LABEL = re.compile(r"(?<![\w.])((?:\w{1,40}\.){0,8})(\w{0,40}(?:Error|Exception))(?:: |\()")


def fits(error: BaseException, code: str, said_before: str) -> bool:
    """`said_before` is the error's text up to the message, where a wrapper names the type that it carries."""
    accepted = _ALWAYS.union(CAUSES[code].raised_as)
    return _is_accepted(error, accepted) and _label_is_accepted(said_before, accepted)


def _is_accepted(error: BaseException, accepted: frozenset[str]) -> bool:
    kind = type(error)
    home = kind.__module__.partition(".")[0]
    if home in LIBRARIES:
        return True
    if not _is_pythons_own(home):
        return False
    if kind is Exception:  # how a compile worker's failure comes back
        return _was_raised_in_a_library(error) or messages.FROM_A_WORKER.is_in(error)
    if kind.__name__ in _ABOUT_DATA and error.__traceback__ and not _was_raised_in_a_library(error):
        return False
    return _descends_from(kind, accepted)


def _descends_from(kind: type, names: frozenset[str]) -> bool:
    return any(base.__name__ in names for base in kind.__mro__)


def _was_raised_in_a_library(error: BaseException) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if not _acts_for_its_caller(frame)]
    return bool(frames) and not LIBRARIES.isdisjoint(
        re.split(r"[\\/]", frames[-1].f_code.co_filename.removesuffix(".py"))
    )


def _acts_for_its_caller(frame: FrameType) -> bool:
    """Python's own library, and the code that Inductor generates."""
    module = str(frame.f_globals.get("__name__", ""))
    is_generated = module.startswith(_GENERATED) or (not module and frame.f_code.co_filename == "<string>")
    return is_generated or _is_pythons_own(module)


def _is_pythons_own(module: str) -> bool:
    home = module.partition(".")[0]
    return home != "__main__" and home in sys.stdlib_module_names


def _label_is_accepted(text: str, accepted: frozenset[str]) -> bool:
    *_, (module, name) = [("", ""), *_LABEL.findall(text.rpartition("most recent call last")[2])]
    if module:
        return module.partition(".")[0] in LIBRARIES or _is_pythons_own(module)
    kind = getattr(builtins, name, Exception)
    return kind is Exception or _descends_from(kind, accepted)
