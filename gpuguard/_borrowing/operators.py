"""What an operator's schema says about its arguments, and what it leaves unsaid."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpuguard._core.dispatcher import split_name

Arguments = dict[str, Any]

# torch's kernels change these, and their schemas do not say so. A test compares every argument after every operator.
_WRITTEN_IN_SECRET = ("running_mean", "running_var", "noise")
_OVERWRITES_SELF = re.compile(r"(copy|normal|uniform|bernoulli|random|exponential|cauchy|geometric|log_normal)_")


class Operator:
    def __init__(self, qualified_name: str) -> None:
        self.qualified_name = qualified_name
        self.namespace, self.name, self.overload = split_name(qualified_name)
        packet = getattr(getattr(torch.ops, self.namespace), self.name)
        self.op: Any = getattr(packet, self.overload or "default")
        self.is_torchs = self.namespace == "aten"

        parameters = self.op._schema.arguments
        self.names: tuple[str, ...] = tuple(parameter.name for parameter in parameters)
        self._keywords = {parameter.name for parameter in parameters if parameter.kwarg_only}
        aliases = {p.name: p.alias_info.before_set for p in parameters if p.alias_info and p.alias_info.is_write}
        self.written = frozenset(aliases)
        # An extension's schema is often inferred from C++, and then declares no write at all.
        self.maybe_written = frozenset(_WRITTEN_IN_SECRET if self.is_torchs else self.names) - self.written
        self.unread = self.written & self._overwritten() if self.is_torchs else frozenset()
        results = [result.alias_info for result in self.op._schema.returns]
        self.gives_views = any(alias and not alias.is_write for alias in results)
        # For each result, the argument that it is, if any.
        self.returns: list[str | None] = [
            alias and next((name for name in aliases if aliases[name] == alias.before_set), None) for alias in results
        ]
        takes_numbers = self.is_torchs and torch._C._should_allow_numbers_as_tensors(self.name)
        self.tensors_only = [p.name for p in parameters if isinstance(p.type, torch.TensorType) and not takes_numbers]

    def _overwritten(self) -> set[str]:
        return self._keywords | ({"self"} if _OVERWRITES_SELF.fullmatch(self.name) else set())

    def bind(self, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
        """The dispatcher leaves out the last arguments where they have their default values."""
        return dict(zip(self.names, args, strict=False), **kwargs)

    def call(self, function: Callable[..., Any], arguments: Arguments) -> Any:
        """Call a function that has the operator's parameters, perhaps under other names."""
        positional = [value for name, value in arguments.items() if name not in self._keywords and name in self.names]
        return function(*positional, **dict(list(arguments.items())[len(positional) :]))

    def has_kernel(self, key: str) -> bool:
        return bool(torch._C._dispatch_has_kernel_for_dispatch_key(self.qualified_name, key))

    def call_kernel(self, key: str, arguments: Arguments) -> Any:
        """Run the kernel that is registered under a key, whatever the arguments' own keys are."""
        return self.op._op_dk(getattr(torch._C.DispatchKey, key), **arguments)

    def is_among(self, names: re.Pattern[str]) -> bool:
        return self.is_torchs and _fits(names, self.name)


find_operator = functools.cache(Operator)


@functools.cache
def _fits(names: re.Pattern[str], name: str) -> bool:
    return bool(names.fullmatch(name))


def tensors_in(value: Any) -> list[Tensor]:
    """Those of one argument or result."""
    if isinstance(value, Tensor):
        return [value]
    return [item for item in value if isinstance(item, Tensor)] if isinstance(value, (list, tuple)) else []


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    return [map_tensors(function, item) for item in value] if isinstance(value, (list, tuple)) else value
