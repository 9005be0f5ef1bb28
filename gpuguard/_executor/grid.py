"""Dividing the launch grid into batches of programs, and running each from its plan or by tracing it."""

import math

import torch

from .arguments import Arguments
from .errors import NotExecutable
from .frontend.waits import Waiting
from .program import Program
from .runtime import plans
from .runtime.addresses import AddressSpace
from .runtime.plans import Batch, Cursor, Paused, Recording, TooLarge
from .runtime.steps import Options
from .runtime.tape import HOST_ELEMENTS, Tape
from .tracing.control import run_region
from .tracing.frame import Frame, Regroup

# The elements of one temporary. A CPU wants them to stay in cache; a GPU wants few, large ops.
CPU_BATCH_ELEMENTS = 1 << 20
GPU_BATCH_ELEMENTS = 1 << 23
_STRIPPED_FACTOR = 8  # a batch that runs in strips has no large temporaries, and each batch costs a trace
_BRANCHING_FACTOR = 4  # a kernel that branches on its data is often traced anew
_MAX_GROUPS = 8  # into which one batch may be divided

Grid = tuple[int, int, int]


def run_grid(program: Program, grid: Grid, arguments: Arguments) -> Recording | None:
    """Return the plan if it was there already, and is one straight run of calls."""
    budget = CPU_BATCH_ELEMENTS if arguments.is_on_cpu else GPU_BATCH_ELEMENTS
    key = (program, grid, budget, program.needs_small_batches, arguments.key)
    plan = None if arguments.is_capturing else plans.find(key)
    if plan and plan.straight:
        for segment in plan.straight:
            segment.run_alone(arguments.inputs)
        plan.replays += 1
        return plan
    launch = _Launch(program, grid, arguments, budget, plan or Recording())
    if plan:
        for batch in plan.batches:
            launch.advance(launch.start(batch))
    else:
        launch.trace_grid()
    launch.finish_waiting()
    if not plan and not arguments.is_capturing:
        plans.keep(key, launch.plan, is_straight=program.host_op is None)
    return None


class _Launch:
    def __init__(self, program: Program, grid: Grid, arguments: Arguments, budget: int, plan: Recording) -> None:
        if arguments.is_capturing and program.host_op:
            raise NotExecutable(f"a CUDA graph capture, in which {program.host_op} cannot wait for the GPU")
        self.program, self.grid, self.arguments, self.plan = program, grid, arguments, plan
        self._inputs = [*arguments.inputs, AddressSpace(arguments.device, arguments.inputs)]
        self._options = Options(arguments.device, budget, program.rewrites, arguments.is_capturing)
        self._max_elements = budget * (_BRANCHING_FACTOR if program.branches_on_data and arguments.is_on_cpu else 1)
        self._small_size = self._size_for(self._max_elements)
        self._paused: list[Cursor] = []

    def _size_for(self, elements: int) -> int:
        if self.program.waiting is Waiting.FOR_PROGRAMS:
            return 1
        return max(1, min(elements // self.program.block_elements, HOST_ELEMENTS))

    def start(self, batch: Batch) -> Cursor:
        limit = self._max_elements if len(batch.programs) > self._small_size else None
        can_pause = self.program.waiting is not Waiting.NEVER
        return Cursor(self.plan, batch, self._inputs, self._options, limit, can_pause)

    def trace_grid(self) -> None:
        done, total = 0, math.prod(self.grid)
        while done < total:
            is_large = self.arguments.is_on_cpu and not self.program.needs_small_batches
            size = self._size_for(self._options.batch_elements * _STRIPPED_FACTOR) if is_large else self._small_size
            self._trace_programs(torch.arange(done, min(done + size, total), device="cpu"))
            done += size

    def _trace_programs(self, programs: torch.Tensor) -> None:
        pending, spare_groups = [programs], _MAX_GROUPS - 1
        while pending:
            batch = Batch(pending.pop(0))
            try:
                self.advance(self.start(batch), spare_groups)
            except Regroup as regroup:
                pending[:0] = regroup.groups
                spare_groups -= len(regroup.groups) - 1
            except TooLarge:
                for part in batch.programs.split(self._small_size):
                    self._trace_programs(part)
            else:
                self.plan.add(batch)

    def advance(self, cursor: Cursor, spare_groups: int = 0) -> bool:
        """Run a batch until it ends or has to wait. Return whether it got anywhere."""
        try:
            if not cursor.replay():
                _trace(self.program, self.grid, self.arguments, cursor, spare_groups)
        except Paused as pause:
            self._paused.append(cursor)
            return not pause.is_stuck
        finally:
            self.program.needs_small_batches |= cursor.was_too_large
        return True

    def finish_waiting(self) -> None:
        """Give the waiting batches their turns, in alternating order, so that a chain resolves either way."""
        idle_passes = 0
        while self._paused:
            waiting, self._paused = self._paused[::-1], []
            progress = [self.advance(cursor) for cursor in waiting]
            idle_passes = 0 if any(progress) else idle_passes + 1
            if idle_passes == 2:
                raise RuntimeError(
                    f"{self._paused[0].waits_at} waits for ever: no program of this launch is left that could change "
                    "what it reads. A lock or flag may need to be zeroed before the launch."
                )


def _trace(program: Program, grid: Grid, arguments: Arguments, cursor: Cursor, spare_groups: int) -> None:
    tape = Tape(cursor, program.block_elements)
    frame = Frame(tape, program.functions, grid, cursor.batch.programs)
    frame.allow_regrouping(spare_groups)
    run_region(frame, program.entry, arguments.values(tape))
    tape.finish()
