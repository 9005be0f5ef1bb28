"""Dropping the copies and views that a trace makes to be safe. In a small launch each costs as much as arithmetic."""

from collections import defaultdict
from collections.abc import Hashable

import torch

from .steps import WRITING, Kind, TapeStep

_MAX_EARLY_USERS = 2


def use_before_overwriting(steps: list[TapeStep], live: set[int]) -> list[TapeStep]:
    """A view is copied when its memory is about to be written. If its few users can run first, it need not be."""
    copies = [index for index, step in enumerate(steps) if step.function is torch.clone and step.output not in live]
    if not copies:
        return steps
    made_at, users = {step.output: index for index, step in enumerate(steps)}, defaultdict(set)
    for index, step in enumerate(steps):
        for register in step.inputs:
            users[register].add(index)
    steps, positions = list(steps), {index: float(index) for index in range(len(steps))}
    for copy in copies:
        write = next(index for index in range(copy, len(steps)) if steps[index].kind in WRITING)
        (view,), output = steps[copy].inputs, steps[copy].output
        waiting = [steps[index] for index in users[output]]
        if len(waiting) > _MAX_EARLY_USERS or any(step.kind is not Kind.POINTWISE for step in waiting):
            continue
        if all(made_at.get(register, -1) < write for step in waiting for register in step.inputs):
            del positions[copy]
            for index in users[output]:
                steps[index] = steps[index].renamed({output: view})
                positions[index] = min(positions[index], write - 0.5)
    return [steps[index] for index in sorted(positions, key=positions.__getitem__)]


def drop_needless_views(steps: list[TapeStep], live: set[int]) -> list[TapeStep]:
    """Make each view of an argument once, and leave it to broadcasting to add dimensions in front."""
    same: dict[int, int] = {}
    first: dict[Hashable, int] = {}
    shorter: dict[int, int] = {}
    shapes, result = {step.output: step.shape for step in steps}, []
    for step in steps:
        step = step.renamed(same) if same else step
        if step.function is torch.as_strided and step.output not in live:
            if (earlier := first.setdefault((step.inputs, step.parameters), step.output)) != step.output:
                same[step.output] = earlier
                continue
        elif step.function is torch.reshape and (shape := shapes.get(step.inputs[0])):
            if step.shape == (1,) * (len(step.shape) - len(shape)) + shape:
                shorter[step.output] = step.inputs[0]
        elif step.kind is Kind.POINTWISE and not shorter.keys() >= set(step.inputs):
            step = step.renamed(shorter)
        result.append(step)
    return result
