"""Dividing the launch grid into batches of programs, and running each from its plan or by tracing it."""

from __future__ import annotations

import math

import torch

from .arguments import Arguments
from .program import Program
from .runtime import plans
from .runtime.plans import Batch, Cursor, Plan
from .runtime.tape import HOST_ELEMENTS, Tape
from .tracing.control import run_region
from .tracing.frame import Frame, Regroup

# The elements of one value of a batch. A CPU wants its temporaries to stay in cache; a GPU wants few, large ops.
CPU_BATCH_ELEMENTS = 1 << 20
GPU_BATCH_ELEMENTS = 1 << 23
_BRANCHING_FACTOR = 4  # a kernel that branches on its data is often traced anew, at a cost for each batch
_MOST_GROUPS = 8  # into which one batch may be divided


def run_grid(program: Program, grid: tuple[int, int, int], arguments: Arguments) -> None:
    budget = CPU_BATCH_ELEMENTS if arguments.is_on_cpu else GPU_BATCH_ELEMENTS
    key = (program, grid, budget, arguments.key)
    if plan := plans.find(key):
        for batch in plan.batches:
            cursor = Cursor(plan, batch, arguments.inputs, arguments.device)
            if not cursor.replay():
                _trace(program, grid, arguments, batch, cursor, spare_groups=0)
        return
    if program.branches_on_data and arguments.is_on_cpu:
        budget *= _BRANCHING_FACTOR
    plan, total = Plan(), math.prod(grid)
    size = max(1, min(budget // program.block_elements, HOST_ELEMENTS))
    for start in range(0, total, size):
        pending, spare_groups = [torch.arange(start, min(start + size, total), device="cpu")], _MOST_GROUPS - 1
        while pending:
            batch = Batch(pending.pop(0))
            try:
                cursor = Cursor(plan, batch, arguments.inputs, arguments.device)
                _trace(program, grid, arguments, batch, cursor, spare_groups)
            except Regroup as regroup:
                pending[:0] = regroup.groups
                spare_groups -= len(regroup.groups) - 1
            else:
                plan.add(batch)
    plans.keep(key, plan)


def _trace(
    program: Program, grid: tuple[int, int, int], arguments: Arguments, batch: Batch, cursor: Cursor, spare_groups: int
) -> None:
    tape = Tape(cursor, len(arguments.inputs))
    frame = Frame(tape, program.functions, grid, batch.programs, spare_groups)
    run_region(frame, program.entry, arguments.values(tape))
    tape.finish()
