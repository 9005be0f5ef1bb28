"""A library function's arguments by name, and the errors for those that are wrong. Dynamo traces this module."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Arguments = dict[str, Any]

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, Tensor)


class Rejected(Exception):
    """Invalid arguments, with the error that the library raises for them on a machine where it works."""

    def __init__(self, message: str, kind: type[Exception]) -> None:
        super().__init__(message)
        self.kind = kind


def require(condition: object, message: str, kind: type[Exception] = RuntimeError) -> None:
    if not condition:
        raise Rejected(message, kind)


def require_tensors(given: Arguments, names: tuple[str, ...], *, may_be_none: bool = False) -> None:
    for name in names:
        value = given.get(name)
        require(isinstance(value, Tensor) or (may_be_none and value is None), f"{name} must be a tensor", TypeError)


def is_number(value: object) -> bool:
    return isinstance(value, _NUMBERS) or type(value).__module__ == "numpy"


class Parameters:
    """Those of the installed release. Their order has changed between releases, and their names have not."""

    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = inspect.signature(function).parameters.values()
        named = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        self.names = tuple(each.name for each in named)
        self.defaults = {each.name: each.default for each in named if each.default is not each.empty}
        self.takes_any_keyword = any(each.kind is each.VAR_KEYWORD for each in parameters)

    def bind(self, args: tuple[Any, ...], kwargs: Arguments, undeclared: tuple[str, ...]) -> Arguments | None:
        """None: Python will reject the call. Of the keywords that only `**kwargs` takes, `undeclared` are kept."""
        given = dict(zip(self.names, args))  # noqa: B905 (older Dynamo cannot trace `strict`)
        if len(given) < len(args):
            return None
        for name, value in kwargs.items():
            if name in given or not (name in self.names or self.takes_any_keyword):
                return None
            if name in self.names or name in undeclared:
                given[name] = value
        for name in self.names:
            if name not in given:
                if name not in self.defaults:
                    return None
                given[name] = self.defaults[name]
        return given
