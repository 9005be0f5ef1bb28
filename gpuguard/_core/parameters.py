"""Reading one argument of a call that a wrapper passes on whole.

A wrapper takes `*args, **kwargs`, after at most a positional-only `self`. One that restated its function's signature
would raise TypeError in a healthy job as soon as a release added a keyword.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Parameter:
    """Where this release of a function takes an argument. Make it while patching, so that a patch steps aside if not.

    Positions count `self`. `usual_position` serves where another library's wrapper hides the signature.
    """

    def __init__(self, function: Callable[..., Any], name: str, usual_position: int) -> None:
        signature = inspect.getfullargspec(inspect.unwrap(function))
        self._name = name
        if name in signature.args:
            self._position = signature.args.index(name)
        elif name in signature.kwonlyargs:
            self._position = sys.maxsize
        elif signature.varargs:
            self._position = usual_position
        else:
            raise TypeError(f"{function.__qualname__} has no parameter {name}")

    def value(self, args: Args, kwargs: Kwargs) -> Any:
        """None where the call leaves it out."""
        return args[self._position] if len(args) > self._position else kwargs.get(self._name)

    def call_with(self, function: Callable[..., Any], args: Args, kwargs: Kwargs, value: object) -> Any:
        """Make the same call, with another value for this argument."""
        args, kwargs = self.replaced(args, kwargs, value)
        return function(*args, **kwargs)

    def replaced(self, args: Args, kwargs: Kwargs, value: object) -> tuple[Args, Kwargs]:
        if len(args) > self._position:
            return (*args[: self._position], value, *args[self._position + 1 :]), kwargs
        return args, {**kwargs, self._name: value}
