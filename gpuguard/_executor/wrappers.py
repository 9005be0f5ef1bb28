"""Launching through `@triton.heuristics` and `@triton.autotune`: all that they do, except timing."""

import copy
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from triton.compiler import errors as compiler_errors
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction

from .errors import NotExecutable
from .launcher import launch_function, prepare_function
from .library_wrappers import kernels_inside, run_wrapper

_Action = Callable[[Any, Any, Sequence[Any], Mapping[str, Any], bool], object]

# Kept apart from the autotuner's own cache, whose choices are the fastest for a compiled kernel.
_choices: weakref.WeakKeyDictionary[Any, dict[tuple[Any, ...], Any]] = weakref.WeakKeyDictionary()


def _unwrap(
    action: _Action, kernel: Any, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any], as_fallback: bool
) -> Any:
    while not isinstance(kernel, JITFunction):
        if isinstance(kernel, Heuristics):
            kwargs = dict(kwargs)
            for name, heuristic in kernel.values.items():
                kwargs[name] = heuristic({**_by_name(kernel, args), **kwargs})
        elif isinstance(kernel, Autotuner):
            config = _configure(kernel, args, kwargs, action is launch_function, as_fallback)
            kwargs = _with_config(kwargs, config)
        elif action is launch_function:
            return run_wrapper(kernel, functools.partial(launch_wrapped, as_fallback=as_fallback), grid, args, kwargs)
        else:  # a library's wrapper may add arguments, and only running it would tell
            return kernels_inside(kernel)
        kernel = kernel.fn
    try:
        return action(kernel, grid, args, kwargs, as_fallback)
    except NotExecutable as refusal:
        raise NotExecutable(refusal.reason, kernel.__name__) from None


launch_wrapped = functools.partial(_unwrap, launch_function)
prepare_wrapped = functools.partial(_unwrap, prepare_function)


def _by_name(kernel: Any, args: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(kernel.arg_names, args, strict=False))


def _with_config(kwargs: Mapping[str, Any], config: Any) -> dict[str, Any]:
    return dict(**kwargs, **config.all_kwargs())


def _configure(tuner: Any, args: Sequence[Any], kwargs: Mapping[str, Any], for_real: bool, as_fallback: bool) -> Any:
    """Choose a configuration and, unless this is a trial, call the hooks that precede its launch."""
    named = {**_by_name(tuner, args), **kwargs}
    key = _tuning_key(tuner, named)
    choices = _choices.setdefault(tuner, {})
    config = tuner.cache.get(key) or choices.get(key)
    is_new = config is None
    if config is None:
        config = _first_that_runs(tuner, args, kwargs, as_fallback)
    if not for_real:
        return config
    named |= config.all_kwargs()
    if is_new and len(tuner.configs) > 1:  # as in Triton, only a launch that tunes gets `reset_to_zero`
        tuner.pre_hook(named if hasattr(tuner, "keys") else [named.get(n) for n in tuner.arg_names], reset_only=True)
    choices[key] = tuner.best_config = config
    if config.pre_hook is not None:
        config.pre_hook(named)
    return config


def _tuning_key(tuner: Any, named: Mapping[str, Any]) -> tuple[Any, ...]:
    if len(tuner.configs) == 1:
        return ()
    names = tuner.keys if hasattr(tuner, "keys") else [tuner.arg_names[index] for index in tuner.key_idx]
    given = {name: value for name, value in named.items() if name in tuner.arg_names}
    dtypes = [str(value.dtype) for value in given.values() if hasattr(value, "dtype")]
    return (*(given[name] for name in names if name in given), *dtypes)


def _first_that_runs(tuner: Any, args: Sequence[Any], kwargs: Mapping[str, Any], as_fallback: bool) -> Any:
    configs = tuner.configs
    if len(configs) > 1:
        private = copy.copy(tuner)  # pruning reads the arguments from the tuner, which threads share
        private.nargs = _by_name(tuner, args)
        configs = private.prune_configs(dict(kwargs))
    failure: Exception = ValueError("no autotuner configuration is left after pruning")
    for config in configs:
        if len(tuner.configs) > 1 and (conflicts := kwargs.keys() & config.kwargs.keys()):
            raise ValueError(f"Conflicting meta-parameters: {', '.join(conflicts)} are set by the autotuner.")
        configured = _with_config(kwargs, config)
        # A hook that sets a descriptor's block shape has to come first. Any other waits: it may write to a tensor.
        if config.pre_hook and any(hasattr(value, "block_shape") for value in (*args, *kwargs.values())):
            config.pre_hook({**_by_name(tuner, args), **configured})
        try:
            prepare_wrapped(tuner.fn, None, args, configured, as_fallback)
        except (compiler_errors.CompileTimeAssertionFailure, NotExecutable) as error:
            failure = error
        else:
            return config
    raise failure
