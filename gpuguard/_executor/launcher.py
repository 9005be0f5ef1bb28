"""One launch of a JITFunction: find its program, then its plan, and run that."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from triton.language import constexpr

from .arguments import Arguments, flatten
from .errors import NotExecutable
from .frontend import ttir
from .grid import run_grid
from .program import Program, build_program


class _Specialisations:
    """The programs of one kernel. It must not refer to the kernel, which would then live for ever."""

    def __init__(self, kernel: Any) -> None:
        self.bind = ttir.make_binder(kernel)
        self.programs: dict[tuple[Any, ...], Program | str] = {}  # or the obstacle, so as not to find it again
        self.constants: list[Any] = []  # a key may hold the address of one, which must not pass to another object


_kernels: weakref.WeakKeyDictionary[Any, _Specialisations] = weakref.WeakKeyDictionary()


def prepare_function(
    kernel: Any, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Program, ttir.Call, Arguments]:
    """Do all that can fail before a launch, and nothing that has an effect."""
    known = _kernels.get(kernel) or _kernels.setdefault(kernel, _Specialisations(kernel))
    call = known.bind(args, kwargs)
    constants, variables = flatten(call.arguments.items(), call.types)
    # As text, since 1, 1.0 and True are equal, and a constexpr need not be hashable.
    key = (kernel.src, str((call.types, constants, call.options)), *_functions_among(constants))
    program = known.programs.get(key)
    if program is None:
        try:
            program = build_program(ttir.generate(kernel, call))
        except NotExecutable as refusal:
            program = refusal.obstacle
        known.constants += constants
        known.programs[key] = program
    if isinstance(program, str):
        raise NotExecutable(program)
    _check_globals(kernel)
    return program, call, Arguments(program, variables)


def launch_function(kernel: Any, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    program, call, arguments = prepare_function(kernel, grid, args, kwargs)
    if callable(grid):
        grid = grid(call.arguments)
    x, y, z = map(operator.index, (grid[0], *grid[1:], 1, 1)[:3])
    if min(x, y, z) > 0:
        # The public context managers would take a fifth of a small launch.
        with torch._C._InferenceMode(True), torch._C._DisableAutocast():
            run_grid(program, (x, y, z), arguments)


def _functions_among(constants: Iterable[Any]) -> Iterator[int]:
    """Their addresses: two functions can have one name."""
    for constant in constants:
        value = constant.value if isinstance(constant, constexpr) else constant
        if isinstance(value, tuple):
            yield from _functions_among(value)
        elif callable(value):
            yield id(value)


def _check_globals(kernel: Any) -> None:
    """A program has its globals built in, as a compiled kernel has; Triton raises the same error."""
    for (name, _), (value, scope) in kernel.used_global_vals.items():
        if name not in scope or (scope[name] is not value and scope[name] != value):
            raise RuntimeError(
                f"Global variable {name} has changed since we compiled this kernel, from {value} to {scope.get(name)}"
            )
