"""Below the traceback of an environment failure that nothing could absorb, its diagnosis."""

import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any

from gpuguard._core import journal, ladder, policy
from gpuguard._core.containment import contained
from gpuguard._core.patches import Patches
from gpuguard._core.record import Diagnosis
from gpuguard._core.render import render
from gpuguard._diagnosis.api import diagnose

_SITE = "traceback"
_EXPLAINED_IN = "_gpuguard_explained_in_process"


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
        result = hook(*args, **kwargs)
        with contained(_SITE, "explaining an uncaught error"):
            error = find_error(*args, **kwargs)
            if isinstance(error, Exception) and policy.mode() != "off":
                _explain(error)
        return result

    return explaining_hook


def _explain(error: Exception) -> None:
    from gpuguard._diagnosis.chains import links

    # Hooks nest: one that another library has wrapped outlives `uninstall`, and is wrapped again by `install`.
    if vars(error).get(_EXPLAINED_IN) == os.getpid():
        return
    # Python 3.10 prints no notes, and no Python prints those on the error inside one of Inductor's wrappers.
    notes = [n for link in links(error) for n in getattr(link, "__notes__", ()) if str(n).startswith("[gpuguard]")]
    diagnoses = [] if notes or any(map(ladder.has_diagnosis_in_message, links(error))) else diagnose(error)
    if not notes and not diagnoses:
        return
    vars(error)[_EXPLAINED_IN] = os.getpid()
    shown = "".join(traceback.format_exception(error))
    for note in dict.fromkeys(notes):
        if note.partition("\n")[0] not in shown:
            journal.say(note)
    for diagnosis in diagnoses:
        if f"[gpuguard] {diagnosis.code}: " not in shown:
            _announce(diagnosis, is_likeliest=diagnosis is diagnoses[0])


def _announce(diagnosis: Diagnosis, *, is_likeliest: bool) -> None:
    """The journal says a thing once, but a notebook's cell that is run again has lost its earlier output."""
    was_said = any((e["code"], e["site"]) == (diagnosis.code, _SITE) for e in journal.report()["events"])
    if is_likeliest:
        journal.record(diagnosis, _SITE, "raised", "", "", None)
    if was_said or not is_likeliest:
        journal.say(render(diagnosis))
