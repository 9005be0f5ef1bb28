"""Running a sequence of steps on a few programs at a time, so that its temporaries stay in a CPU's cache.

The programs of a launch have no order, so this is as valid as smaller batches are. But it needs only one trace.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch

from . import accesses
from .in_place import reuse_temporaries
from .steps import ANY_REGION, WRITING, Kind, Options, Rows, Segment, TapeStep, with_lifetimes

STRIPS_PER_BATCH = 4
_NARROW = 8  # a step with so few elements in a row gains nothing from the cache, and is best called once
_LONG_ROW = 8192  # so few of them make a strip that they are often evenly spaced
_SPARE_REGISTERS = 1 << 62  # above the counted registers, and above the addresses that name constants


def strip_elements(options: Options) -> int:
    return max(options.batch_elements // STRIPS_PER_BATCH, 1)


class _RowWise:
    """Steps that work row by row on the same lanes."""

    def __init__(self, rows: Rows) -> None:
        self.lanes = rows.lanes
        self.steps: list[TapeStep] = []
        self.made: set[int] = set()
        self._written: set[int | None] = set()
        self._has_checks = False

    def add(self, step: TapeStep) -> None:
        self.steps.append(step)
        self.made.add(step.output)
        self._has_checks |= step.kind is Kind.EFFECT
        if step.kind in WRITING:
            self._written |= {step.region, ANY_REGION}

    def close(self, viewed: dict[int, int]) -> list[TapeStep | _RowWise]:
        """The run, and after it those of its narrow steps that can wait until all strips are done."""
        kept: list[TapeStep] = []
        after: list[TapeStep] = []
        needed: set[int] = set()
        writes_later = False
        for step in reversed(self.steps):
            if step.kind in WRITING or step.kind is Kind.EFFECT:
                can_wait = not kept
            else:
                can_wait = not writes_later or (step.region is None and viewed.keys().isdisjoint(step.inputs))
            if can_wait and step.rows and step.rows.width <= _NARROW and step.output not in needed:
                after.append(step)
            else:
                kept.append(step)
                needed.update(step.needs)
                writes_later |= step.kind in WRITING
        self.steps, self.made = kept[::-1], {step.output for step in kept}
        return [self, *after[::-1]]

    def can_follow(self, step: TapeStep, viewed: dict[int, int]) -> bool:
        """May the step be moved to before this run?"""
        if step.kind in WRITING or not self.made.isdisjoint(step.inputs):
            return False
        gathers = step.kind is not Kind.VIEW and step.region is not None
        if (self._has_checks and (gathers or step.kind is Kind.EFFECT)) or (gathers and step.region in self._written):
            return False
        return not any(viewed[register] in self._written for register in step.inputs if register in viewed)


def in_strips(steps: list[TapeStep], live: set[int], options: Options) -> list[TapeStep]:
    if not any(step.rows for step in steps):
        return steps
    pieces = list(_find_runs(steps))
    needed, result = set(live), []
    for piece in reversed(pieces):
        own = piece.steps if isinstance(piece, _RowWise) else [piece]
        result += reversed(_stripped(piece, needed, options) if isinstance(piece, _RowWise) else own)
        needed.update(register for step in own for register in step.needs)
    return result[::-1]


def _find_runs(steps: list[TapeStep]) -> Iterator[TapeStep | _RowWise]:
    viewed = {step.output: step.region for step in steps if step.kind is Kind.VIEW and step.region is not None}
    run = None
    for step in steps:
        is_wide = step.rows is not None and step.rows.width > _NARROW and step.kind is not Kind.VIEW
        if run and not is_wide and run.can_follow(step, viewed):
            yield step
            continue
        if run and not (step.rows and step.rows.lanes == run.lanes):
            yield from run.close(viewed)
            run = None
        if not run and step.rows and is_wide:
            run = _RowWise(step.rows)
        if run:
            run.add(step)
        else:
            yield step
    if run:
        yield from run.close(viewed)


def _stripped(run: _RowWise, needed: set[int], options: Options) -> list[TapeStep]:
    """One step for the whole run, after those that allocate the results that later steps need."""
    rows = [step.rows for step in run.steps if step.rows]
    height = max(strip_elements(options) // max(row.width for row in rows), 1)
    wide = [step for step in run.steps if step.rows and step.rows.width > _NARROW and step.kind is not Kind.VIEW]
    if len(wide) < 2 or run.lanes.size < 2 * height:
        return run.steps
    inner, results = [], {}
    only_reads = not any(step.kind in WRITING for step in run.steps)
    for step in run.steps:
        is_long_read = step.function is accesses.gather and step.rows and step.rows.width >= _LONG_ROW
        if is_long_read and only_reads and step.output not in needed:
            inner.append(step._replace(kind=Kind.VIEW, function=accesses.gather_or_view))
            continue
        if step.output not in needed or step.kind in WRITING or step.kind is Kind.EFFECT:
            inner.append(step)
            continue
        empty = functools.partial(torch.empty, step.shape, dtype=step.dtype, device=options.device)
        slot = _SPARE_REGISTERS + step.output
        results[slot] = TapeStep(Kind.FRESH, empty, (), (), step.output, step.shape, step.dtype)
        if step.kind in (Kind.POINTWISE, Kind.CONTIGUOUS):
            inner.append(step._replace(into=slot))
        else:
            inner += [step, TapeStep(Kind.WRITE, torch.Tensor.copy_, (slot, step.output), (), ~slot, (), step.dtype)]
    outside = list({register: None for step in run.steps for register in step.needs if register not in run.made})
    sliced = {register for row in rows for register in row.sliced if register not in run.made}
    segment = Segment(with_lifetimes(reuse_temporaries(inner, needed & run.made), set()), {})
    function = functools.partial(_run_strips, segment, [*outside, *results], [*sliced, *results], height)
    inputs = (*outside, *(step.output for step in results.values()))
    output = _SPARE_REGISTERS + run.steps[0].output
    return [*results.values(), TapeStep(Kind.WRITE, function, inputs, (), output, (), torch.int8)]


def _run_strips(segment: Segment, names: list[int], sliced: list[int], height: int, *values: Any) -> None:
    whole = dict(zip(names, values, strict=True))
    height *= min(torch.get_num_threads(), STRIPS_PER_BATCH)  # each thread has a cache of its own
    for strip in zip(*(whole[register].split(height) for register in sliced), strict=True):
        segment.run(whole | dict(zip(sliced, strip, strict=True)))
