"""Giving our functions to the files of a transformers model that import flash-attn themselves."""

import ast
import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from packaging.version import Version

from gpuguard._attention.supplied import new_module
from gpuguard._core.ladder import CannotApply
from gpuguard._core.patches import Patches

from . import FLASH_2, FLASH_3, VERSION, padding, provide, skipped_code
from .stand_ins import for_a_framework

_FRAMEWORK = "transformers.modeling_utils"
_SINKS = "s_aux=self."
_served: set[tuple[ModuleType, str]] = set()  # with the version of FlashAttention


def files_of(model: type) -> list[ModuleType]:
    """Those that define the class and its bases, and what they import from their own folders, as remote code does."""
    bases = model.__mro__[: [base.__module__ for base in model.__mro__].index(_FRAMEWORK)]
    found = list(dict.fromkeys(filter(None, (sys.modules.get(base.__module__) for base in bases))))
    for module in found:  # it grows meanwhile
        found += [each for each in dict.fromkeys(_neighbours(module)) if each not in found]
    finished = [name for name in list(sys.modules) if name != "__main__"]  # a module moves to the end once it has run
    order = {name: position for position, name in enumerate(finished)}
    return sorted(found, key=lambda module: order.get(module.__name__, len(order)))


@functools.lru_cache(maxsize=256)  # each part of a model is checked by itself
def _neighbours(module: ModuleType) -> list[ModuleType]:
    names = []
    for node in ast.walk(ast.parse(skipped_code.source_of(module))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):  # a relative import in a script
                home = importlib.util.resolve_name("." * node.level + (node.module or ""), module.__package__)
                names += [home, *(f"{home}.{alias.name}" for alias in node.names)]
    return [each for each in map(sys.modules.get, names) if type(each) is ModuleType and _lies_beside(each, module)]


def _lies_beside(other: ModuleType, module: ModuleType) -> bool:
    file, folder = vars(other).get("__file__"), Path(vars(module).get("__file__") or "unsaved").absolute().parent
    if not file or not Path(file).is_relative_to(folder) or other.__name__.partition(".")[0] == "gpuguard":
        return False
    return "site-packages" not in Path(file).relative_to(folder).parts  # an environment inside the project


def serve(files: Iterable[ModuleType], model: type, version: str) -> None:
    """Serve all of them, or change nothing and raise CannotApply. A file comes after those that it imports."""
    plans: dict[ModuleType, skipped_code.Skipped] = {}
    changed: set[str] = set()
    for module in files:
        if (module, version) not in _served:
            if _SINKS in skipped_code.source_of(module):
                raise CannotApply("the model has attention sinks, which flash-attn would leave out in silence")
            plans[module] = skipped_code.find(module, _look_ups(version).keys(), _package(version), changed)
            changed = changed | plans[module].names
    for base in model.__mro__:
        if (plan := plans.get(sys.modules.get(base.__module__, sys))) and base.__name__ in plan.names:
            raise CannotApply(f"the class {base.__name__} was defined for a machine without flash-attn")
    with contextlib.ExitStack() as undo:
        for module, plan in plans.items():
            undo.callback(_restore, vars(module), dict(vars(module)))
            _serve_file(module, plan, version)
        undo.pop_all()
    _served.update((module, version) for module in plans)


def _serve_file(module: ModuleType, plan: skipped_code.Skipped, version: str) -> None:
    namespace = vars(module)
    if plan.asks_again and not module.__name__.startswith(
        "transformers.modeling_"
    ):  # the framework's own answers stay true
        namespace.update({name: answer for name, answer in _look_ups(version).items() if name in namespace})
    try:
        with as_if_installed(version, module, sys.modules["transformers.utils"]):
            skipped_code.run(module, plan)
    except ImportError as error:
        raise CannotApply(f"{module.__name__} needs more than attention: {error}") from None
    if plan.unpads_to_four and namespace.get("unpad_input") is padding.unpad_input:
        namespace["unpad_input"] = lambda *args, **kwargs: padding.unpad_input(*args, **kwargs)[:4]


def _restore(namespace: dict[str, Any], before: dict[str, Any]) -> None:
    for name in namespace.keys() - before.keys():
        del namespace[name]
    namespace.update(before)


@contextlib.contextmanager
def as_if_installed(version: str, *askers: ModuleType) -> Iterator[None]:
    """Within the block, imports find our functions, and these modules' look-ups say that the package is there."""
    patches = Patches()
    try:
        for name, answer in _look_ups(version).items():
            for asker in (each for each in askers if name in vars(each)):
                patches.set(asker, name, answer)
        for name, module in _package(version).items():
            patches.set_module(name, module)
        yield
    finally:
        patches.undo()


@functools.cache
def _look_ups(version: str) -> dict[str, Callable[..., bool]]:
    """By their names in transformers."""
    names = ["is_flash_attn_available", f"is_flash_attn_{version}_available"]
    if version == "3":
        return dict.fromkeys(names, lambda *args, **kwargs: True)
    return {
        **dict.fromkeys([*names, "is_flash_attn_greater_or_equal_2_10"], lambda *args, **kwargs: True),
        "is_flash_attn_greater_or_equal": lambda library_version: Version(VERSION) >= Version(library_version),
    }


@functools.cache
def _package(version: str) -> dict[str, ModuleType]:
    """The modules that GPUGUARD_PROVIDE would supply, where no import finds them."""
    functions = for_a_framework(is_flash_3=version == "3")[1]
    if version == "3":
        return {FLASH_3[0]: functions}
    package = new_module("flash_attn", is_package=True)
    provide.fill_package(package, functions)
    modules = {"flash_attn": package, FLASH_2: functions}
    for name, fill in provide.HELPERS.items():
        fill(modules.setdefault(name, new_module(name, is_package=True)))
    for name, module in list(modules.items())[1:]:
        parent, _, child = name.rpartition(".")
        setattr(modules[parent], child, module)
    return modules
