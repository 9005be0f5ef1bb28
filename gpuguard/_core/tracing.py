"""Scopes that Dynamo traces through. Their code never runs, so they leave a mark on the graph being traced."""

import sys
from typing import Any

from .dynamo import constant, skip_frame
from .policy import Mode, Scope

SCOPE_ATTRIBUTE = "_gpuguard_scope"  # on a decorated function

_MARKS = "_gpuguard_marks"
_STRICTEST_FIRST = ("strict", "repair", "fallback", None, "off")


@skip_frame
def _tracing_context() -> Any:
    guards = sys.modules.get("torch._guards")
    return guards and getattr(guards._TLS, "tracing_context", None)


@constant
@skip_frame
def mark_if_traced(name: str, mode: Mode | None) -> bool:
    """Whether Dynamo is tracing the caller, which it finds out by really calling this while it traces."""
    context = _tracing_context()
    if context is None:
        return False
    vars(context).setdefault(_MARKS, set()).add(Scope(name, mode))
    return True


def traced_scope() -> Scope | None:
    """A graph is compiled or not as a whole, so the strictest scope in it decides."""
    marks: set[Scope] = getattr(_tracing_context(), _MARKS, set())
    return min(marks, key=lambda scope: (_STRICTEST_FIRST.index(scope.mode), scope.name), default=None)


def traced_function() -> str:
    translator = getattr(getattr(sys.modules.get("torch._dynamo.symbolic_convert"), "tls", None), "current_tx", None)
    if translator is None:
        return "a graph"
    code = translator.f_code
    if translator.f_globals.get("__name__", "").startswith("torch."):  # the frame that Dynamo puts round a module
        wrapped = translator.f_locals.get("fn", translator.f_locals.get("self"))
        if wrapped is not None:
            return str(getattr(wrapped, "__name__", type(wrapped).__name__))
    return f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})"


def scope_of(model: object) -> Scope | None:
    """The scope that decorates a function, or a module's forward."""
    scope = getattr(getattr(model, "forward", model), SCOPE_ATTRIBUTE, None)
    return scope if isinstance(scope, Scope) else None
