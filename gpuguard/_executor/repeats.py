"""A launch that keeps being repeated gets one function, which checks the arguments and runs the plan.

A decoding model makes many tiny launches between products that empty the processor's caches. Binding the arguments and
finding the plan then takes as long as computing, mostly in cache misses, of which straight code has the fewest.
"""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from . import gpu_limits
from .arguments import PLAIN_TENSORS, Arguments, Parameter, stream_state
from .runtime.plans import Recording

Repeat = Callable[[Any, Sequence[Any]], bool]  # given the grid and the arguments; False: it has run nothing

_AUTOGRAD_KEYS = ("ADInplaceOrView", "AutogradFunctionality", "AutogradOther", "AutogradNestedTensor")
unseen_by_autograd = functools.partial(
    torch._C._ExcludeDispatchKeyGuard,
    functools.reduce(
        operator.or_,
        (
            torch._C.DispatchKeySet(key)
            for name, key in torch._C.DispatchKey.__members__.items()
            if name in _AUTOGRAD_KEYS or name.startswith("Autocast")
        ),
    ),
)


class Launch(NamedTuple):
    """One that has run from a straight plan."""

    plan: Recording
    grid: tuple[int, int, int]
    arguments: Arguments


def in_three_dimensions(grid: Sequence[int]) -> tuple[int, int, int]:
    x, y, z = map(operator.index, (grid[0], *grid[1:], 1, 1)[:3])
    return x, y, z


def make_repeat(
    launch: Launch,
    given: Sequence[Any],
    defaults: Sequence[Any],
    parameters: Mapping[int, Parameter],
    by_name: Mapping[str, int],
    as_fallback: bool,
) -> Repeat | None:
    """Positions count `given` and then `defaults`. The function's text holds only numbers and names made here."""
    values, arguments = [*given, *defaults], launch.arguments
    inputs = zip((values[at] for at in parameters), arguments.inputs, strict=True)
    if not all(map(_is_taken_as_it_is, inputs)) or any(map(torch.is_tensor, defaults)):
        return None
    pointers = [at for at in parameters if type(values[at]) in PLAIN_TENSORS]
    scope = {
        **{f"was{at}": value for at, value in enumerate(values) if at not in pointers},
        **{f"type{at}": type(value) for at, value in enumerate(values)},
        **{f"dtype{at}": values[at].dtype for at in pointers},
        **{f"name{at}": name for name, at in by_name.items()},
        "find_plan": weakref.ref(launch.plan),  # the cache of plans decides how long it lives
        "in_three_dimensions": in_three_dimensions,
        "has_working_gpu": gpu_limits.has_working_gpu,
        "stream_state": stream_state,
        "device": arguments.device,
        "unseen_by_autograd": unseen_by_autograd,
        "without_modes": torch._C.DisableTorchFunction,
    }
    names = [f"{'new' if at < len(given) else 'was'}{at}" for at in range(len(values))]
    named = ", ".join(f"name{at}: {names[at]}" for at in by_name.values())
    conditions = [
        *(f"type(new{at}) is type{at}" for at in range(len(given))),
        *(_same_scalar(at, value, parameters.get(at)) for at, value in enumerate(given) if at not in pointers),
        *_same_memory({at: values[at] for at in pointers}, arguments.is_on_cpu),
        *_same_device_state(arguments, as_fallback),
        "(plan := find_plan()) is not None",
    ]
    text = f"""
def repeat(grid, given):
    [{", ".join(names[: len(given)])}] = given
    with without_modes():
        try:
            if not ({" and ".join(conditions)}):
                return False
        except RuntimeError:  # a tensor without memory, which the long way reports
            return False
    if callable(grid):
        grid = grid({{{named}}})
    if in_three_dimensions(grid) != {launch.grid}:
        return False
    with without_modes(), unseen_by_autograd():
        for segment in plan.straight:
            segment.run_alone([{", ".join(names[at] for at in parameters)}])
    return True
"""
    exec(text, scope)
    repeat: Repeat = scope["repeat"]
    return repeat


def _is_taken_as_it_is(pair: tuple[Any, Any]) -> bool:
    value, taken = pair
    return value is taken or (type(value) is type(taken) is int and value == taken)


def _same_scalar(at: int, value: Any, parameter: Parameter | None) -> str:
    """A plan serves any value that decides no address or branch, if Triton gives it the same type."""
    is_free = parameter is not None and not parameter.steers
    if type(value) is float:
        return "True" if is_free else f"new{at}.hex() == was{at}.hex()"
    if is_free and type(value) is int and value != 1 and parameter and parameter.dtype is torch.int32:
        return f"{-(2**31)} <= new{at} < {2**31} and new{at} != 1" if -(2**31) <= value < 2**31 else "False"
    return f"new{at} == was{at}"


def _same_memory(tensors: Mapping[int, torch.Tensor], is_on_cpu: bool) -> Iterator[str]:
    with torch._C.DisableTorchFunction():
        spans = {at: (x.untyped_storage().data_ptr(), x.untyped_storage().nbytes()) for at, x in tensors.items()}
        offsets = {at: x.storage_offset() for at, x in tensors.items()}
    for at, (_, size) in spans.items():
        yield f"new{at}.dtype is dtype{at} and new{at}.storage_offset() == {offsets[at]} and not new{at}.is_neg()"
        yield f"new{at}.is_cpu" if is_on_cpu else f"new{at}.device == device"
        yield f"(storage := new{at}.untyped_storage()).nbytes() == {size} and (start{at} := storage.data_ptr()) >= 0"
    for (a, (start_a, size_a)), (b, (start_b, size_b)) in itertools.combinations(spans.items(), 2):
        if -size_b < start_b - start_a < size_a:
            yield f"start{b} - start{a} == {start_b - start_a}"
        else:
            yield f"not {-size_b} < start{b} - start{a} < {size_a}"


def _same_device_state(arguments: Arguments, as_fallback: bool) -> Iterator[str]:
    if not arguments.is_on_cpu:
        yield f"stream_state(device) == (False, {arguments.stream})"
    elif as_fallback:
        yield "not has_working_gpu()"
