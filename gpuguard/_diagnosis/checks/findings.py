"""A foreseen fault, and what it means for each way of using the GPU."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

from ..record import Diagnosis

Feature = Literal["eager", "torch.compile", "triton", "sdpa", "xformers"]
Outcome = Literal["works", "repaired", "falls back", "fails"]  # under the guard, from best to worst

FEATURES: tuple[Feature, ...] = get_args(Feature)
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)


@dataclass(frozen=True)
class Finding:
    diagnosis: Diagnosis
    outcomes: Mapping[Feature, Outcome] = field(default_factory=dict, hash=False)


def for_all(outcome: Outcome) -> dict[Feature, Outcome]:
    return dict.fromkeys(FEATURES, outcome)


def for_kernels(outcome: Outcome) -> dict[Feature, Outcome]:
    """For both users of Triton's compiler."""
    return {"torch.compile": outcome, "triton": outcome}


# torch.compile can do without Triton. A hand-written kernel cannot even be defined.
WITHOUT_TRITON: dict[Feature, Outcome] = {"torch.compile": "falls back", "triton": "fails"}
