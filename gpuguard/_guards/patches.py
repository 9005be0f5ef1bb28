"""Patches that can be taken back."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

_ABSENT = object()


class ModuleOf:
    """The module that defines a function. Up to 3.2, Triton keeps its back ends out of `sys.modules`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__dict__ = function.__globals__


class Patches:
    """All that one site has changed.

    Replacements are plain functions, because Dynamo cannot trace through proxies. One that another library has
    since wrapped cannot be removed, so each must check `_policy.is_guarded` before it acts.
    """

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def wrap(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        """Replace an attribute that must exist with `make(original)`."""
        self.set(owner, name, make(inspect.getattr_static(owner, name)))

    def set(self, owner: Any, name: str, replacement: Any) -> None:
        original = vars(owner).get(name, _ABSENT)
        setattr(owner, name, replacement)

        def restore() -> None:
            if vars(owner).get(name) is not replacement:
                return
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

        self.on_undo(restore)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
