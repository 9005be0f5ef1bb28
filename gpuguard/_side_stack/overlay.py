"""The side stack of this process: its modules and its metadata take the place of the environment's own.

It is laid at the start, and looked at again whenever torch or a companion is asked for, until torch has been imported:
a launcher installs packages and then imports them, in one process.
"""

import os
import site
import sys
from importlib.machinery import ModuleSpec, PathFinder

from . import stored
from .process import CHOICE, FIX, HELD, NONE, UNDECIDED, is_worker, program

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from typing import Any

    from .stored import Stack

_DECISIVE = ("torch", "torchvision", "torchaudio", "torchcodec", "torchao", "triton", "xformers", "bitsandbytes")
_SAID = "_GPUGUARD_SIDE_STACK_SAID"  # children inherit it, and do not say the same again


class _Overlay:
    """A finder, just ahead of Python's own, so that other libraries' import hooks still see every import."""

    def __init__(self) -> None:
        self.stack: Stack | None = None
        self.is_settling = self.is_stopped = False
        self._settled_for: object = None
        # Without the variable, a worker's job began before the environment had a side stack.
        self.held = os.environ.get(HELD, NONE) if is_worker() else UNDECIDED

    def find_spec(self, name: str, path: "Sequence[str] | None" = None, target: object = None) -> ModuleSpec | None:
        if name in _DECISIVE:
            self.settle()
        if name == "torch":
            os.environ[HELD] = self.stack["folder"] if self.stack else NONE
        if self.stack is None or name not in self.stack["modules"]:
            return None
        spec = PathFinder.find_spec(name, [*sys.path[: _position(self.stack)], self.stack["folder"]])
        if spec is None or (spec.origin and name != "nvidia"):
            # Where Python's own finder agrees, it is left to that one, and to hooks that have come in just before it.
            return None if spec and getattr(PathFinder.find_spec(name), "origin", None) == spec.origin else spec
        # Several wheels share this folder. CUDA 12's make `nvidia` a regular package, which would hide all others.
        folders = (os.path.join(root, name) for root in dict.fromkeys([self.stack["folder"], *sys.path]))
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = list(filter(os.path.isdir, folders))
        return spec

    def find_distributions(self, context: "Any" = None) -> "Iterable[Any]":
        """It finds none itself, and filters the finders after it, to which the importlib_metadata package adds one."""
        if getattr(context, "name", None) in (None, *_DECISIVE):
            self.settle()
        for finder in sys.meta_path:
            find = getattr(finder, "find_distributions", None)
            if find and finder is not self and not hasattr(find, "hides_shadowed"):
                finder.find_distributions = self._without_shadowed(find)  # type: ignore[attr-defined]
        return ()

    def _without_shadowed(self, find: "Callable[..., Any]") -> "Callable[..., Any]":
        def find_distributions(*args: "Any", **kwargs: "Any") -> "Any":
            found, stack = find(*args, **kwargs), self.stack
            context = next(iter((*args, *kwargs.values())), None)
            if stack is None or stack["folder"] not in getattr(context, "path", sys.path):
                return found
            return (each for each in found if not _is_shadowed(str(getattr(each, "_path", "")), stack))

        find_distributions.hides_shadowed = True  # type: ignore[attr-defined]
        return find_distributions

    def settle(self, *, is_start: bool = False) -> None:
        if self.is_settling or self.is_stopped or "torch" in sys.modules:
            return
        self.is_settling = True
        try:
            if (state := self._state(is_start)) != self._settled_for:
                self._settled_for = state
                self._settle(is_start)
        except Exception as error:  # it must not stop a Python, which may be the one that runs `gpuguard fix --undo`
            self.lay(None)
            _say(f"it cannot be read: {error}", is_start)
        finally:
            self.is_settling = False

    def _state(self, is_start: bool) -> object:
        """An installer, and a fix, change the time of the folder that they write to."""
        known = (*self.stack["places"], os.path.dirname(self.stack["folder"])) if self.stack else ()
        folders = (*site.getsitepackages([sys.prefix]), *known)
        return is_start, {folder: os.stat(folder).st_mtime_ns for folder in folders if os.path.isdir(folder)}

    def _settle(self, is_start: bool) -> None:
        # Launchers try out any Python with -c, and most such code never imports torch.
        if FIX in os.environ and self.held == UNDECIDED and not (is_start and program()[0] == "-c"):
            from . import fixing

            fixing.fix_if_needed(is_start=is_start)
        record = os.environ.get(CHOICE) or os.path.join(stored.home(), stored.RECORD)
        if not os.path.exists(record) and not stored.attached_home():
            self.lay(None)
            return
        stack = stored.read(record)
        if self.held not in (UNDECIDED, stack["folder"]):  # the parent's own path reaches a worker
            self.lay(None)
            return
        reason = stored.why_stale(stack) or _torch_ahead(stack) or ("" if is_start else stored.why_needless(stack))
        self.lay(None if reason else stack)
        _say(reason, is_start)

    def lay(self, stack: "Stack | None") -> None:
        if stack == self.stack:
            return
        if self.stack:
            sys.path[:] = [entry for entry in sys.path if entry != self.stack["folder"]]
            for name in (name for name in self.stack["absent"] if sys.modules.get(name) is None):
                sys.modules.pop(name, None)
        self.stack = stack
        if stack:
            if stack["folder"] not in sys.path:
                sys.path.insert(_position(stack), stack["folder"])
            for name in stack["absent"]:
                sys.modules.setdefault(name, None)  # type: ignore[arg-type]
            site.addsitedir(stack["folder"])  # for its packages' own start-up files


def _position(stack: "Stack") -> int:
    places = set(map(os.path.realpath, stack["places"]))
    return next((index for index, entry in enumerate(sys.path) if os.path.realpath(entry) in places), len(sys.path))


def _torch_ahead(stack: "Stack") -> str:
    """One that PYTHONPATH or the script's folder offers is the user's choice."""
    for entry in sys.path[: _position(stack)]:
        if entry != stack["folder"] and os.path.isfile(os.path.join(entry, "torch", "version.py")):
            return f"another torch comes first, from {os.path.abspath(entry)}"
    return ""


def _is_shadowed(metadata: str, stack: "Stack") -> bool:
    folder, entry = os.path.split(metadata)
    name = stored.name_of(entry)
    return folder != stack["folder"] and (name in stack["packages"] or name in stack["hidden"])


def _say(reason: str, is_start: bool) -> None:
    """Only to a program that asks for torch."""
    if reason and not is_start and sys.stderr and os.environ.get(_SAID) != ascii(reason):
        os.environ[_SAID] = ascii(reason)
        lines = (
            f"[gpuguard] the side stack steps aside, since {reason}.",
            f"  For {sys.executable}, `gpuguard fix` makes a new one if it is needed, and `--undo` removes this one.",
        )
        for line in lines:
            print("".join(each if each.isprintable() else ascii(each)[1:-1] for each in line), file=sys.stderr)


_overlay = _Overlay()


def start() -> None:
    if _overlay not in sys.meta_path:
        position = sys.meta_path.index(PathFinder) if PathFinder in sys.meta_path else 0
        sys.meta_path.insert(position, _overlay)
        os.environ[HELD] = _overlay.held
        _overlay.settle(is_start=True)


def stop() -> None:
    _overlay.is_stopped = True
    _overlay.lay(None)


def describe() -> str:
    _overlay.settle()
    return f"{stored.summary(_overlay.stack)} in {_overlay.stack['folder']}" if _overlay.stack else ""


def hidden() -> list[str]:
    return list(_overlay.stack["hidden"]) if _overlay.stack else []
