"""Announcing a remedy, which the mode may forbid, also from inside a compiled graph.

Dynamo would wrap a GuardError raised while it traces, and it reuses a graph in whichever scope calls it next. So a
graph gets an operator that gives the notice each time it runs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from ... import _policy, _tracing
from ..._ladder import Fault
from .traceable import define

_F = TypeVar("_F", bound=Callable[..., Any])

FELL_BACK = "fell back to attention made of torch's own operators, with the same values and gradients"


class Notice(NamedTuple):
    fault: Fault
    action: Literal["repair", "fall back", "refuse"] = "fall back"
    detail: str = FELL_BACK

    def give(self) -> None:
        if self.action == "refuse":
            raise self.fault.refusal(self.detail)
        if self.action == "repair":
            self.fault.repair(self.detail)
        else:
            self.fault.fall_back(self.detail)


_filed: dict[str, tuple[Notice, _policy.Scope | None]] = {}


def constant(function: _F) -> _F:
    """Have Dynamo run the function once, while it traces: `assume_constant_result`, without importing Dynamo.

    Start the function's name with `gpuguard_`. Dynamo may store the result under it, among the user's globals.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def file(notice: Notice) -> str:
    """Keep a notice for the graph being traced, under a name that is the same in every process that shares a cache."""
    scope = _tracing.traced_scope()
    in_scope = f" in {scope.name} ({scope.mode})" if scope else ""
    name = f"{notice.fault.diagnosis.code}, {notice.fault.where}{in_scope}: {notice.detail}"
    _filed[name] = notice, scope
    return name


def give_when_run(name: str, query: Tensor) -> Tensor:
    """Return the query, multiplied by a one that comes from the notice so that no compiler can drop that."""
    one: Tensor = torch.ops.gpuguard.notice(query.detach(), name)
    return query * one


def _give(like: Tensor, name: str) -> Tensor:
    if name in _filed:  # it is not, in an exported program that another process has loaded
        notice, scope = _filed[name]
        with _policy.entered(scope):
            if _policy.mode() != "off":
                notice.give()
    return like.new_ones(())


define("notice", "(Tensor like, str name) -> Tensor", _give, lambda like, name: like.new_empty(()))
