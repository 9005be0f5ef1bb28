"""ComfyUI's page, which its users watch in the place of the console: its error dialog, and a notice of a slow run."""

import functools
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from gpuguard._core import imports, journal, policy
from gpuguard._core.containment import contained
from gpuguard._core.parameters import Parameter
from gpuguard._core.patches import Patches
from gpuguard._integrations.shown_errors import addition

from ..profile import SITE

NOTICE = "gpuguard.notice"  # web/gpuguard.js listens for it


def patch(_: ModuleType, patches: Patches) -> None:
    """ComfyUI's own modules have names that any program might use, so they are awaited only within it."""
    wanted = [True]
    patches.on_undo(wanted.clear)

    def patch_executor(execution: ModuleType) -> None:
        with contained(SITE, "patching ComfyUI's executor"):
            if wanted and hasattr(execution, "PromptExecutor"):
                patches.wrap(execution.PromptExecutor, "handle_execution_error", _with_the_cause)
                patches.wrap(execution.PromptExecutor, "add_message", _with_a_notice)
                execution.nodes.EXTENSION_WEB_DIRS["gpuguard"] = str(Path(__file__).with_name("web"))

    imports.after_import("execution", patch_executor)


def _with_the_cause(handle: Callable[..., Any]) -> Callable[..., Any]:
    details, failure = Parameter(handle, "error", 5), Parameter(handle, "ex", 6)

    @functools.wraps(handle)
    def handling(*args: Any, **kwargs: Any) -> Any:
        with contained(SITE, "adding the cause to ComfyUI's dialog"):
            shown = details.value(args, kwargs)
            if text := addition(failure.value(args, kwargs), lambda: shown["exception_message"]):
                shown["exception_message"] = f"{shown['exception_message'].rstrip()}\n\n{text}"
        return handle(*args, **kwargs)

    return handling


def _with_a_notice(add_message: Callable[..., Any]) -> Callable[..., Any]:
    event, before = Parameter(add_message, "event", 1), dict[tuple[str, ...], int]()

    @functools.wraps(add_message)
    def adding(executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        with contained(SITE, "telling ComfyUI's page of a fallback"):
            if event.value((executor, *args), kwargs) == "execution_success" and policy.is_guarded(SITE):
                faults = _fallbacks_since(before)
                if faults and executor.server.client_id is not None:
                    executor.server.send_sync(NOTICE, {"faults": faults}, executor.server.client_id)
        return add_message(executor, *args, **kwargs)

    return adding


def _fallbacks_since(counts: dict[tuple[str, ...], int]) -> list[dict[str, str]]:
    faults = {}
    for event in journal.report()["events"]:
        key = (event["code"], event["site"], event["scope"], event["summary"])
        if event["action"] == "fell-back" and event["count"] > counts.get(key, 0):
            counts[key] = event["count"]
            faults[event["code"], event["fix"]] = {name: str(event[name]) for name in ("code", "summary", "fix")}
    return list(faults.values())
