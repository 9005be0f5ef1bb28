"""Patches that can be taken back."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

_ABSENT = object()


class ModuleOf:
    """The module that defines a function, for one that its library keeps out of `sys.modules`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__dict__ = function.__globals__


class Patches:
    """All that one site has changed.

    Replacements are plain functions, because Dynamo cannot trace through proxies. One that another library has
    since wrapped cannot be removed, so each must check `policy.is_guarded` before it acts.
    """

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self.names: list[str] = []

    def __bool__(self) -> bool:
        return bool(self._undo)

    def __str__(self) -> str:
        return ", ".join(self.names) or ("installed its hooks" if self else "nothing to patch here")

    def wrap(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        """Replace an attribute that must exist with `make(original)`."""
        self.set(owner, name, make(inspect.getattr_static(owner, name)))

    def set(self, owner: Any, name: str, replacement: Any) -> None:
        """Replace an attribute that must exist: under a name that has moved, nobody would read the replacement."""
        inspect.getattr_static(owner, name)
        self.add(owner, name, replacement)

    def add(self, owner: Any, name: str, replacement: Any) -> None:
        """Set an attribute that may be new."""
        original = vars(owner).get(name, _ABSENT)
        setattr(owner, name, replacement)
        self.names.append(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")

        def restore() -> None:
            if vars(owner).get(name) is not replacement:
                return
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

        self.on_undo(restore)

    def set_module(self, name: str, module: object) -> None:
        """Put a module into `sys.modules`. None hides the one of that name."""
        modules: dict[str, Any] = sys.modules
        previous, modules[name] = modules.get(name), module
        self.names.append(f"module {name}")

        def restore() -> None:
            if modules.get(name, _ABSENT) is module:
                del modules[name]
                if previous is not None:
                    modules[name] = previous

        self.on_undo(restore)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
