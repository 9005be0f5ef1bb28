"""One specialisation of a kernel, checked from end to end so that running it cannot meet an unknown op."""

from dataclasses import dataclass

from . import scalars
from .errors import NotExecutable
from .frontend import loops, patterns, waits
from .frontend.dataflow import Dataflow, mark_last_uses
from .frontend.ir import CARRIERS, Op, Region, Type, largest_block, walk
from .frontend.parser import parse
from .tracing.rules import is_structural

_NEED_THE_HOST = {"tt.atomic_cas", "tt.atomic_poll", "tt.int_to_ptr", "tt.print"}


@dataclass(eq=False)
class Program:
    entry: Region
    functions: dict[str, Region]
    parameters: list[Type]
    steers: list[bool]  # for each parameter: does its value decide an address, a mask or a branch?
    block_elements: int  # of its largest block
    rewrites: bool
    branches_on_data: bool
    waiting: waits.Waiting
    host_op: Op | None  # one that waits for the device whatever the data
    needs_small_batches: bool  # set once a large batch has been seen to need large temporaries


def build_program(ttir: str, rewrites: bool) -> Program:
    definitions = parse(ttir).regions[0][0].ops
    functions = {op.attributes["sym_name"]: op.regions[0] for op in definitions}
    entry = next(op.regions[0] for op in definitions if op.attributes.get("sym_visibility", "public") == "public")
    for region in functions.values():
        patterns.split_inline_assembly(region)
        if rewrites:
            patterns.mark_fused_ops(region)
    ops = list(walk(*functions.values()))
    for op in ops:
        _resolve(op)
    dataflow = Dataflow(functions)
    steering, branches_on_data = dataflow.steering_values(), dataflow.branches_on_data()
    dataflow.mark_pointers_read_as_integers()
    waiting = waits.mark_waits(functions, entry, dataflow, rewrites)
    for region in functions.values():
        if rewrites:
            loops.mark_recurrences(region)
        mark_last_uses(region)
    return Program(
        entry,
        functions,
        entry[0].argument_types,
        [name in steering for name in entry[0].arguments],
        largest_block(ops),
        rewrites,
        branches_on_data,
        waiting,
        next((op for op in ops if op.name in _NEED_THE_HOST or op.keeps_all_bits), None),
        needs_small_batches=not rewrites or any(op.name in ("tt.dot", "tt.dot_scaled") for op in ops),
    )


def _resolve(op: Op) -> None:
    for kind in (*op.operand_types, *op.result_types):
        if kind.element not in CARRIERS:
            raise NotExecutable(f"the type {kind.element} in {op}")
    if not is_structural(op):
        op.function = scalars.function_for(op)
