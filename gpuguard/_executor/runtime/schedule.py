"""From recorded steps to the calls that are worth making: no dead work, few temporaries, and none kept too long."""

import torch

from .fewer_calls import drop_needless_views, use_before_overwriting
from .in_place import compute_into_targets, reuse_temporaries
from .steps import WRITING, Kind, Options, Segment, TapeStep, with_lifetimes
from .strips import in_strips
from .uploads import upload


def schedule(
    steps: list[TapeStep],
    constants: dict[int, torch.Tensor],
    options: Options,
    needed_later: set[int] | None = None,
    watched: int | None = None,
) -> Segment:
    live = needed_later or set()
    steps = _drop_dead(steps, live)
    if options.rewrites:
        steps = compute_into_targets(use_before_overwriting(steps, live), constants, live)
        steps = reuse_temporaries(in_strips(steps, live, options), live)
        steps = _drop_dead(drop_needless_views(steps, live), live)
    used = {register for step in steps for register in step.inputs}
    uploaded = {key: upload(value, options) for key, value in constants.items() if key in used}
    return Segment(with_lifetimes(steps, live), uploaded, needed_later, watched)


def _drop_dead(steps: list[TapeStep], live: set[int]) -> list[TapeStep]:
    needed, kept = set(live), []
    for step in reversed(steps):
        if step.output in needed or step.kind in WRITING or step.kind is Kind.EFFECT:
            needed.update(step.needs)
            kept.append(step)
    return kept[::-1]
