"""Announcing a remedy, which the mode may forbid, also from inside a compiled graph.

Dynamo would wrap a GuardError raised while it traces, and it reuses a graph in whichever scope calls it next. So a
graph gets an operator that gives the notice each time it runs.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from . import policy, tracing
from .ladder import Fault
from .operators import define

FELL_BACK = "fell back to attention made of torch's own operators, with the same values and gradients"


class Notice(NamedTuple):
    fault: Fault
    action: Literal["repair", "fall back", "refuse"] = "fall back"
    detail: str = FELL_BACK

    def give(self) -> None:
        if self.action == "refuse":
            raise self.fault.refusal(self.detail)
        if self.action == "repair":
            self.fault.record_repair(self.detail)
        else:
            self.fault.record_fallback(self.detail)


_registered: dict[str, tuple[Notice, policy.Scope | None]] = {}


def register(notice: Notice) -> str:
    """Keep a notice for the graph being traced, under a name that is the same in every process that shares a cache."""
    scope = tracing.traced_scope()
    in_scope = f" in {scope.name} ({scope.mode})" if scope else ""
    name = f"{notice.fault.diagnosis.code}, {notice.fault.where}{in_scope}: {notice.detail}"
    _registered[name] = notice, scope
    return name


def emit_at_runtime(name: str, query: Tensor) -> Tensor:
    """Return the query times the operator's result, 1, so that dead-code elimination keeps the operator."""
    one: Tensor = torch.ops.gpuguard.notice(query.detach(), name)
    return query * one


def _give(like: Tensor, name: str) -> Tensor:
    if name in _registered:  # it is not, in an exported program that another process has loaded
        notice, scope = _registered[name]
        with policy.entered(scope):
            if policy.is_on():
                notice.give()
    return like.new_ones(())


define("notice", "(Tensor like, str name) -> Tensor", _give, lambda like, name: like.new_empty(()))
