"""Run as a script by any Python, which need not have gpuguard: `entry.py KIND MODULE:FUNCTION ARGUMENT...`.

A "command" gets gpuguard's own dependencies, since the environment's may be too old. A "job" imports torch, which must
meet only the environment's packages. Neither changes `sys.path`, or needs PYTHONPATH, which an embedded Python ignores.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder

PLACES = "_GPUGUARD_DEPENDENCIES"
DEPENDENCIES = ("packaging", "pynvml")  # all that a guarded job imports
COMMANDS_NEED = (*DEPENDENCIES, "filelock", "markdown_it", "mdurl", "pygments", "rich", "tomlkit", "typing_extensions")


def lent_places() -> list[str]:
    return list(filter(None, os.environ.get(PLACES, "").split(os.pathsep)))


def find_lent(name: str, places: list[str]) -> ModuleSpec | None:
    """Each place is a package's folder or a module's file."""
    folders = [os.path.dirname(place) for place in places if os.path.basename(place).partition(".")[0] == name]
    return PathFinder.find_spec(name, folders) if folders else None


class _Lender:
    def __init__(self, names: tuple[str, ...], places: list[str]) -> None:
        self._names, self._places = names, places

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return find_lent(name, self._places) if name in self._names else None


def _call(kind: str, target: str, *arguments: str) -> object:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(here)]
    root, own = os.path.dirname(os.path.dirname(here)), ("gpuguard", "_gpuguard_hook")
    sys.meta_path.insert(0, _Lender(own, [os.path.join(root, name) for name in own]))
    if kind == "command":
        sys.meta_path.insert(0, _Lender(COMMANDS_NEED, lent_places()))
        vars(import_module("_gpuguard_hook"))["is_command"] = True
    else:
        sys.meta_path.append(_Lender(DEPENDENCIES, lent_places()))
    module, _, function = target.partition(":")
    return getattr(import_module(module), function)(*arguments)


if __name__ == "__main__":
    sys.exit(_call(*sys.argv[1:]))  # type: ignore[arg-type]
