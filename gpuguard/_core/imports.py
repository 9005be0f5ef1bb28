"""The one import hook: it acts before a module runs, after it has run, or when it fails."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple


class FailedImport(NamedTuple):
    name: str
    error: Exception
    module: ModuleType | None  # as far as it ran; None for a compiled module that did not load
    loader: Any

    def run_again(self) -> ModuleType | None:
        """Run the module's code once more, for one that fails before it registers anything. None: it failed again."""
        if self.module is not None:
            with contextlib.suppress(Exception):
                self.loader.exec_module(self.module)
                return self.module
        return None


# It returns the module that the import then gives, or None to let the error stand.
Rescue = Callable[[FailedImport], ModuleType | None]

_before: dict[str, list[Callable[[], object]]] = {}
_after: dict[str, list[Callable[[ModuleType], object]]] = {}
_rescues: dict[str, list[Rescue]] = {}


def before_import(name: str, hook: Callable[[], object]) -> None:
    """Call `hook` once, just before the module is first loaded. If it has been, never."""
    if sys.modules.get(name) is None:
        _watch(_before, name, hook)


def before_look_up(names: Iterable[str], hook: Callable[[], object]) -> Callable[[], None]:
    """Call `hook` once, when `importlib.util.find_spec` is first asked for one of these. It may patch that search.

    Return the function that takes the hook away. Where CPython has moved the private search, there is no hook.
    """
    util: dict[str, Any] = vars(importlib.util)
    find, awaited = util.get("_find_spec"), set(names)
    if find is None:
        return awaited.clear

    def find_spec(*args: Any, **kwargs: Any) -> Any:
        if not args or args[0] not in awaited:
            return find(*args, **kwargs)
        withdraw()
        hook()
        return util["_find_spec"](*args, **kwargs)

    def withdraw() -> None:
        awaited.clear()
        if util["_find_spec"] is find_spec:
            util["_find_spec"] = find

    util["_find_spec"] = find_spec
    return withdraw


def after_import(name: str, hook: Callable[[ModuleType], object]) -> None:
    """Call `hook` once with the module: now if it has been imported, else when its import has succeeded."""
    if (module := sys.modules.get(name)) is not None:
        hook(module)
    else:
        _watch(_after, name, hook)


def on_import_error(name: str, rescue: Rescue) -> None:
    """Ask `rescue` each time that the module is found but raises. "package.*" stands for all its submodules."""
    _watch(_rescues, name, rescue)


def _rescues_for(name: str) -> list[Rescue]:
    package, dot, _ = name.partition(".")
    return [*_rescues.get(name, ()), *(_rescues.get(f"{package}.*", ()) if dot else ())]


@contextlib.contextmanager
def hidden(*names: str) -> Iterator[None]:
    """Within the block, these modules can be neither imported nor found."""
    modules: dict[str, Any] = sys.modules
    imported = {name: modules[name] for name in names if name in modules}
    modules.update(dict.fromkeys(names))
    try:
        yield
    finally:
        for name in names:
            modules.pop(name, None)
        modules.update(imported)


def _watch(hooks: dict[str, list[Any]], name: str, hook: object) -> None:
    hooks.setdefault(name, []).append(hook)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class _Finder:
    """It finds nothing itself, and only wraps the loader that the other finders give."""

    def __init__(self) -> None:
        self._searching: set[str] = set()  # another library's hook may ask every finder in its turn

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not (name in _after or name in _before or _rescues_for(name)) or name in self._searching:
            return None
        self._searching.add(name)
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._searching.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._stand_in: ModuleType | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        while hooks := _before.pop(spec.name, None):  # a hook may add more
            for hook in hooks:
                hook()
        try:
            module: ModuleType | None = self._loader.create_module(spec)  # a compiled module loads here
        except Exception as error:
            if not self._rescue(error, None):
                raise
            return None
        return module

    def exec_module(self, module: ModuleType) -> None:
        if self._spec.loader is self:  # type: ignore[comparison-overlap]
            self._spec.loader = module.__loader__ = self._loader
        try:
            if self._stand_in is None:
                self._loader.exec_module(module)
        except Exception as error:
            if not self._rescue(error, module):
                raise
        if self._stand_in is not None:
            module = sys.modules[self._spec.name] = self._stand_in  # an import gives what it then finds there
        for hook in _after.pop(self._spec.name, ()):
            hook(module)

    def _rescue(self, error: Exception, module: ModuleType | None) -> bool:
        failure = FailedImport(self._spec.name, error, module, self._loader)
        self._stand_in = next(filter(None, (rescue(failure) for rescue in _rescues_for(failure.name))), None)
        return self._stand_in is not None


_finder = _Finder()
