"""Telling a message that a job survived from the error that ended it."""

import re
from dataclasses import dataclass

from gpuguard._diagnosis.catalogue import CAUSES, user_errors
from gpuguard._diagnosis.phrases import search

from .window import LogWindow

_LINE = 300  # no more of a line is read, since a log may have lost its line breaks
_TYPE_NAME = 24  # a label is found by its end
_NOTICE_MARK = re.compile(r"warning[:\] \[]|\bwarn[:\]]|\[w\d{0,4} |\b[wi] tensorflow|\b(?:info|debug)[\]: ]")
_FAILURE_MARK = re.compile(r"(?<!dl)error|fatal|traceback|exception|assert|nccl warn")
_WENT_ON = re.compile(
    r"falling back|fall(?:s|ing)? back to (?!eager)|roll back to|\busing [\w ]{1,30} instead|will use "
)
_WAS_OPTIONAL = re.compile(
    r"(?:failed to|could not|unable to) (?:load|import) [\w.-]{1,40}: |not (?:found|available): "
)
_NODE_SKIPPED = re.compile(r"cannot import \S{1,250} module for custom nodes")
# How a launcher or a lazy import reports that something else has failed.
_FROM_LAUNCHERS = (
    "Engine {core|process|loop}",
    "{ChildFailedError|ProcessExitedException|EngineDeadError|BrokenProcessPool|BrokenPipeError|CancelledError}",
    "{Worker|WorkerProc} {failed|initialization failed|proc}",
    "{Failed to import|Could not import module} ",
    "returned non-zero exit status",
    "Error building extension",
    "Ninja build failed",
)
# It starts with one literal, which `re` skips to: this one is searched for through the whole log.
_ERROR_LABEL = re.compile(
    r"e(?:rror(?:(?<=[a-z]error)(?<!dlerror)(?::| traceback \()| occurred when executing|\(s\) in )"
    r"|xception(?::| during processing| message))"
)


@dataclass(frozen=True)
class LastError:
    place: int
    text: str  # the frame that raised it, and its message


def was_survived(window: LogWindow, start: int, end: int) -> bool:
    """Whether the message here was logged as a warning, or the program says that it goes on."""
    before, after = window.line_round(start, end, _LINE)
    next_lines = _ERROR_LABEL.split(window.folded[end : end + _LINE])[0].partition("traceback (")[0]
    if "unavailable_reason" in before or _NODE_SKIPPED.search(before) or _NODE_SKIPPED.search(next_lines):
        return True
    if _NOTICE_MARK.search(_FAILURE_MARK.split(before)[-1]):
        return True
    was_raised = _ERROR_LABEL.search(before + window.folded[start:end])
    return not was_raised and bool(_WAS_OPTIONAL.search(before) or _WENT_ON.search(after[: _LINE // 3]))


def last_error(window: LogWindow, offset: int, start: int, end: int) -> LastError | None:
    """The last error in this span that has a reason of its own, and is not a launcher's report of another."""
    places = [found.start() for found in window.haystack.find(user_errors.FATAL + user_errors.OFTEN_UNLABELLED)]
    places += [found.start() for found in _ERROR_LABEL.finditer(window.folded, start, end)]
    for place in sorted((place for place in places if start <= place < end), reverse=True)[:20]:
        message = window.line_round(place, place, _TYPE_NAME)[0] + window.folded[place : place + _LINE]
        if not search(_FROM_LAUNCHERS, message[:120]):
            return LastError(offset + place, f"{window.origin(place)} {message}")
    return None


def can_lead_to(code: str, package: str | None, error: LastError) -> bool:
    """Whether a fault that the job survived at first can be why it failed later."""
    names = (package.replace("-", "_"),) if package else ()
    is_user_error = search(user_errors.FATAL + user_errors.OFTEN_UNLABELLED, error.text)
    return not is_user_error and bool(search((*CAUSES[code].symptoms, *names), error.text))
