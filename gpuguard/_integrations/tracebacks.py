"""Below the traceback of an environment failure that nothing could absorb, its diagnosis."""

import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from gpuguard._core import journal, ladder, policy
from gpuguard._core.containment import contained
from gpuguard._core.patches import Patches
from gpuguard._core.record import Diagnosis
from gpuguard._core.render import render
from gpuguard._diagnosis.api import diagnose

SITE = "traceback"
_EXPLAINED_IN = "_gpuguard_explained_in_process"

is_in_a_hook = ContextVar("gpuguard_is_in_a_hook", default=False)  # the diagnosis then follows what the hook prints


def patch_hooks(_: ModuleType, patches: Patches) -> None:
    patches.wrap(sys, "excepthook", functools.partial(_then_explain, find_error=lambda kind, error, trace: error))
    patches.wrap(threading, "excepthook", functools.partial(_then_explain, find_error=lambda report: report.exc_value))


def patch_ipython(module: ModuleType, patches: Patches) -> None:
    """Patching the class reaches the shell that is running, one that starts later, and Jupyter's subclass."""
    patches.wrap(module.InteractiveShell, "showtraceback", functools.partial(_then_explain, find_error=_shown_error))


def _shown_error(shell: Any, exc_tuple: Any = None, *args: Any, **kwargs: Any) -> Any:
    return (exc_tuple or sys.exc_info())[1]


def _then_explain(hook: Callable[..., Any], find_error: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(hook)
    def explaining_hook(*args: Any, **kwargs: Any) -> Any:
        token = is_in_a_hook.set(True)
        try:
            result = hook(*args, **kwargs)
        finally:
            is_in_a_hook.reset(token)
        with contained(SITE, "explaining an uncaught error"):
            error = find_error(*args, **kwargs)
            if isinstance(error, Exception) and policy.mode() != "off":
                _explain(error)
        return result

    return explaining_hook


def unshown(error: Exception, shown: Callable[[], str]) -> tuple[list[str], list[Diagnosis]]:
    """The guards' notes on an error, or else its diagnoses, as far as the text that shows it lacks them."""
    from gpuguard._diagnosis.chains import links

    # Python 3.10 prints no notes, and no Python prints those on the error inside one of Inductor's wrappers.
    notes = [n for link in links(error) for n in getattr(link, "__notes__", ()) if str(n).startswith("[gpuguard]")]
    diagnoses = [] if notes or any(map(ladder.has_diagnosis_in_message, links(error))) else diagnose(error)
    text = shown() if notes or diagnoses else ""
    return (
        [note for note in dict.fromkeys(notes) if note.partition("\n")[0] not in text],
        [each for each in diagnoses if f"[gpuguard] {each.code}: " not in text],
    )


def _explain(error: Exception) -> None:
    # Hooks nest: one that another library has wrapped outlives `uninstall`, and is wrapped again by `install`.
    if vars(error).get(_EXPLAINED_IN) == os.getpid():
        return
    notes, diagnoses = unshown(error, lambda: "".join(traceback.format_exception(error)))
    if notes or diagnoses:
        vars(error)[_EXPLAINED_IN] = os.getpid()
    for note in notes:
        journal.say(note)
    for diagnosis in diagnoses:
        if diagnosis is diagnoses[0]:
            journal.record(diagnosis, SITE, "raised", "", "", None, is_said=True)
        journal.say(render(diagnosis))  # each time: a notebook's cell that is run again has lost its earlier output
