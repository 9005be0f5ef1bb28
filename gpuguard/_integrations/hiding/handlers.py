"""Whether a failing import only tests for the package: `try: import package` with `except ImportError:`."""

import ast
import linecache
import sys
import traceback
from collections.abc import Iterator
from types import FrameType

_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError"}
_MACHINERY = ("importlib", "gpuguard", "_gpuguard_hook", "_frozen_importlib", "_frozen_importlib_external")


def is_ready_only_for_absence(error: BaseException) -> bool:
    """Whether the importer would go on after an ImportError, and has no handler for this error."""
    kinds = {kind.__name__ for kind in type(error).__mro__}
    for frame, line in traceback.walk_stack(sys._getframe()):
        if str(frame.f_globals.get("__name__")).partition(".")[0] in _MACHINERY:
            continue
        for handlers in _handlers_around(frame, line):
            if any(_caught_by(handler) & kinds for handler in handlers):
                return False
            if handler := next((each for each in handlers if _caught_by(each) & _IMPORT_ERRORS), None):
                return not any(isinstance(node, ast.Raise) for node in ast.walk(handler))
        if frame.f_code.co_name != "<module>":  # the handlers of a function's callers are not about this import
            break
    return False


def is_caught(error: BaseException) -> bool:
    """Whether an import that is under way lies in a `try` that would go on after this error."""
    kinds = {kind.__name__ for kind in type(error).__mro__}
    for frame, line in traceback.walk_stack(sys._getframe()):
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _MACHINERY:
            handlers = (each for group in _handlers_around(frame, line) for each in group if _caught_by(each) & kinds)
            if any(not any(isinstance(node, ast.Raise) for node in ast.walk(each)) for each in handlers):
                return True
            if frame.f_code.co_name != "<module>":
                break
    return False


def _handlers_around(frame: FrameType, line: int) -> Iterator[list[ast.ExceptHandler]]:
    """Those of each `try` whose body holds the line, the innermost first."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except (SyntaxError, ValueError):
        return
    for node in reversed(list(ast.walk(tree))):
        if isinstance(node, ast.Try) and frame.f_code.co_firstlineno <= node.lineno <= line <= (
            node.body[-1].end_lineno or 0
        ):
            yield node.handlers


def _caught_by(handler: ast.ExceptHandler) -> set[str]:
    if handler.type is None:
        return {"BaseException"}
    return {node.id for node in ast.walk(handler.type) if isinstance(node, ast.Name)}
