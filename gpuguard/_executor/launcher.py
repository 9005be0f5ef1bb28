"""One launch of a JITFunction: find its specialisation, and run that."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from triton.language import constexpr, dtype

from gpuguard._core.policy import settings
from gpuguard._core.state import BoundedCache

from . import gpu_limits, repeats
from .arguments import Arguments, Parameter, Variable, flatten
from .errors import NotExecutable
from .frontend import ttir
from .grid import run_grid
from .kept_kernel import KeptKernel
from .program import build_program

_HASHABLE_CONSTANTS = {int, bool, str, type(None), dtype}
_REPLAYS_BEFORE_REPEAT = 16
_MAX_REPEATS = 4  # of one kernel, since they are tried in turn


class Specialisation:
    """A kernel's program for one set of types and constexprs. It must not refer to the kernel or to an argument."""

    def __init__(self, kernel: Any, call: ttir.BoundArguments, variables: list[Variable], as_fallback: bool) -> None:
        text = ttir.generate(kernel, call, as_fallback)
        self._program = program = build_program(text, settings.rewrites)
        if len(variables) != len(program.parameters):
            raise NotExecutable("this Triton release's way of passing arguments")
        if as_fallback:
            gpu_limits.check_threads(call.options)
        self.parameters = [
            Parameter(variable.name, variable.kind, kind.dtype, kind.is_pointer, steers)
            for variable, kind, steers in zip(variables, program.parameters, program.steers, strict=True)
        ]
        self._types, self._as_fallback = call.types, as_fallback
        self.kept = KeptKernel(kernel, call.arguments, call.options, self._relaunch)
        self.kept.asm["ttir"] = text

    def run(self, grid: Sequence[int], values: Sequence[Any]) -> repeats.Launch | None:
        sizes = repeats.in_three_dimensions(grid)
        # Like a compiled kernel, the launch is unseen by autograd, autocast, tensor subclasses and function modes.
        with repeats.unseen_by_autograd(), torch._C.DisableTorchFunction():
            arguments = Arguments(self.parameters, values)
            if self._as_fallback:
                gpu_limits.check_launch(sizes, arguments)
            plan = run_grid(self._program, sizes, arguments) if min(sizes) > 0 else None
        return repeats.Launch(plan, sizes, arguments) if plan else None

    def _relaunch(self, grid: Sequence[int], arguments: dict[str, Any]) -> None:
        self.run(grid, [variable.value for variable in flatten(arguments.items(), self._types)[1]])


class _Shortcut(NamedTuple):
    """What Triton's binder found for a launch, as positions among its arguments followed by `defaults`."""

    specialisation: Specialisation
    defaults: tuple[Any, ...]
    variables: list[int]
    by_name: dict[str, int]


class _Known:
    """What is known of one kernel. It must not refer to the kernel, which would then live for ever."""

    def __init__(self, kernel: Any) -> None:
        self.bind = ttir.make_binder(kernel)
        self.specialisations: dict[Hashable, Specialisation] = {}
        self.refusals: BoundedCache[Hashable, str] = BoundedCache()
        self.constants: list[Any] = []  # a key may hold the address of one, which must not pass to another object
        self.shortcuts: dict[Hashable, _Shortcut] = {}
        self.repeats: list[tuple[Hashable, repeats.Repeat, KeptKernel]] = []  # the newest first
        self.globals: list[tuple[dict[str, Any], str, Any]] = []  # as last checked: comparing constexprs is slow
        self.names = list(kernel.arg_names)
        self.variable_names = {p.name for p in kernel.params if not p.is_constexpr}

    def check_globals(self, kernel: Any) -> None:
        """A program has its globals built in, as a compiled kernel has; Triton raises the same error."""
        for (name, _), (value, scope) in kernel.used_global_vals.items():
            if name not in scope or (scope[name] is not value and scope[name] != value):
                change = f"from {value} to {scope.get(name)}"
                raise RuntimeError(f"Global variable {name} has changed since we compiled this kernel, {change}")
        self.globals = [(scope, name, scope[name]) for (name, _), (_, scope) in kernel.used_global_vals.items()]

    def shortcut_key(self, names: Sequence[str], values: Sequence[Any]) -> list[Any] | None:
        """All that decides the specialisation, if the arguments are of the usual kinds. Binding takes far longer."""
        key: list[Any] = []
        variable_names = self.variable_names
        for name, value in zip(names, values, strict=False):
            kind = type(value)
            if name not in variable_names:
                if kind not in _HASHABLE_CONSTANTS and kind is not float:
                    return None
                key.append((kind, value.hex() if kind is float else value))
            elif kind is int:
                key.append(value == 1 if -(2**31) <= value < 2**31 else 2 + (2**63 <= value < 2**64))
            elif kind is float or kind is bool or value is None:
                key.append(kind)
            elif isinstance(value, torch.Tensor):
                key.append(value.dtype)
            else:
                return None
        return key


_kernels: weakref.WeakKeyDictionary[Any, _Known] = weakref.WeakKeyDictionary()


def launch_function(
    kernel: Any, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any], as_fallback: bool
) -> KeptKernel:
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    known = _kernels.get(kernel) or _kernels.setdefault(kernel, _Known(kernel))
    for scope, name, value in known.globals:
        if scope.get(name) is not value:
            known.check_globals(kernel)
    given, form = (*args, *kwargs.values()), (kernel.src, as_fallback, settings.rewrites, len(args), *kwargs)
    for repeated_form, repeat, kept in known.repeats:
        if form == repeated_form and repeat(grid, given):
            return kept
    names = (*known.names[: len(args)], *kwargs)
    kinds = known.shortcut_key(names, given)
    key = None if kinds is None else (form, *kinds)
    if shortcut := known.shortcuts.get(key):
        return _launch_by_shortcut(known, shortcut, form, grid, given, as_fallback)
    specialisation, call, variables = _specialise(kernel, known, args, kwargs, as_fallback)
    if key and (shortcut := _make_shortcut(specialisation, call, names)):
        known.shortcuts[key] = shortcut
    specialisation.run(grid(call.arguments) if callable(grid) else grid, [variable.value for variable in variables])
    return specialisation.kept


def _launch_by_shortcut(
    known: _Known, shortcut: _Shortcut, form: Hashable, grid: Any, given: tuple[Any, ...], as_fallback: bool
) -> KeptKernel:
    specialisation, defaults, positions, by_name = shortcut
    values = given + defaults
    if callable(grid):
        grid = grid({name: values[position] for name, position in by_name.items()})
    launch = specialisation.run(grid, list(map(values.__getitem__, positions)))
    # At each power of two, so that a repeat which others have pushed out comes back, but ever more seldom.
    if launch and launch.plan.replays >= _REPLAYS_BEFORE_REPEAT and launch.plan.replays.bit_count() == 1:
        parameters = dict(zip(positions, specialisation.parameters, strict=True))
        if repeat := repeats.make_repeat(launch, given, defaults, parameters, by_name, as_fallback):
            known.repeats = [(form, repeat, specialisation.kept), *known.repeats][:_MAX_REPEATS]
    return specialisation.kept


def prepare_function(
    kernel: Any, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any], as_fallback: bool
) -> KeptKernel:
    """Do all that can fail before a launch, and nothing that has an effect."""
    known = _kernels.get(kernel) or _kernels.setdefault(kernel, _Known(kernel))
    specialisation, _, variables = _specialise(kernel, known, args, kwargs, as_fallback)
    specialisation.run((0,), [variable.value for variable in variables])
    return specialisation.kept


def _specialise(
    kernel: Any, known: _Known, args: Sequence[Any], kwargs: Mapping[str, Any], as_fallback: bool
) -> tuple[Specialisation, ttir.BoundArguments, list[Variable]]:
    call = known.bind(args, kwargs)
    constants, variables = flatten(call.arguments.items(), call.types)
    # As text, since 1, 1.0 and True are equal, and a constexpr need not be hashable.
    text = str((call.types, constants, call.options))
    key = (kernel.src, as_fallback, settings.rewrites, text, *_functions_among(constants))
    if reason := known.refusals.get(key):
        raise NotExecutable(reason)
    if (specialisation := known.specialisations.get(key)) is None:
        known.constants += constants
        try:
            specialisation = known.specialisations[key] = Specialisation(kernel, call, variables, as_fallback)
        except NotExecutable as refusal:
            known.refusals.remember(key, refusal.reason)
            raise
    known.check_globals(kernel)
    return specialisation, call, variables


def _make_shortcut(specialisation: Specialisation, call: ttir.BoundArguments, names: Sequence[str]) -> _Shortcut | None:
    if any(isinstance(kind, tuple) or "tensordesc" in kind for kind in call.types):
        return None
    defaults = {name: value for name, value in call.arguments.items() if name not in names}
    position_of: Callable[[str], int] = [*names, *defaults].index
    by_name = {name: position_of(name) for name in call.arguments}
    variables = [by_name[parameter.name] for parameter in specialisation.parameters]
    return _Shortcut(specialisation, tuple(defaults.values()), variables, by_name)


def _functions_among(constants: Iterable[Any]) -> Iterator[int]:
    """Their addresses: two functions can have one name."""
    for constant in constants:
        value = constant.value if isinstance(constant, constexpr) else constant
        if isinstance(value, tuple):
            yield from _functions_among(value)
        elif callable(value):
            yield id(value)
