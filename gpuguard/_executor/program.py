"""One specialisation of a kernel, checked from end to end so that running it cannot meet an unknown op."""

from __future__ import annotations

import math
from dataclasses import dataclass

from . import scalars
from .errors import NotExecutable
from .frontend.dataflow import Dataflow, mark_last_uses
from .frontend.ir import CARRIERS, Op, Region, Type, walk
from .frontend.parser import parse
from .frontend.patterns import mark_softmaxes
from .tracing.rules import is_structural


@dataclass(frozen=True, eq=False)
class Program:
    entry: Region
    functions: dict[str, Region]
    parameters: list[Type]
    steers: list[bool]  # for each parameter: does its value decide an address, a mask or a branch?
    block_elements: int  # of its largest block
    branches_on_data: bool


def build_program(ttir: str) -> Program:
    definitions = parse(ttir).regions[0][0].ops
    functions = {op.attributes["sym_name"]: op.regions[0] for op in definitions}
    entry = next(op.regions[0] for op in definitions if op.attributes.get("sym_visibility", "public") == "public")
    for region in functions.values():
        mark_softmaxes(region)
    ops = list(walk(*functions.values()))
    for op in ops:
        _resolve(op)
    dataflow = Dataflow(functions)
    if spin := dataflow.spin():
        raise NotExecutable(f"a spin lock or wait loop on {spin}")
    for region in functions.values():
        mark_last_uses(region)
    steering = dataflow.steering_values()
    return Program(
        entry,
        functions,
        entry[0].argument_types,
        [name in steering for name in entry[0].arguments],
        max((math.prod(kind.shape) for op in ops for kind in op.result_types), default=1),
        dataflow.branches_on_data(),
    )


def _resolve(op: Op) -> None:
    for kind in (*op.operand_types, *op.result_types):
        if kind.element not in CARRIERS:
            raise NotExecutable(f"the type {kind.element} in {op}")
    if not is_structural(op):
        op.function = scalars.function_for(op)
