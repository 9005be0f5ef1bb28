"""A look-up of a package that cannot be imported finds nothing.

Libraries ask `importlib.util.find_spec`, and later import what it found.
An import statement does not go through that function, so the program's own import is left as it is.
"""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

from gpuguard._core import policy
from gpuguard._core.containment import contained
from gpuguard._core.ladder import Fault, forced_fault
from gpuguard._core.patches import Patches
from gpuguard._packages import COMPANIONS, PROFILES, profile_of
from gpuguard._packages.profile import SITE

from . import SEEKERS
from .memory import EVERYONE, broken, sought

_NEVER_HIDDEN = {"torch", "triton", "gpuguard", *(each.modules[0] for each in PROFILES if not each.may_be_hidden)}
_NOT_SEEKING = ("gpuguard", "runpy", "pkgutil", "torch")  # they want a package's files, and Dynamo its folder


def watch(util: ModuleType, patches: Patches) -> None:
    # The function behind find_spec also serves those who took that by name, and Dynamo knows find_spec by identity.
    patches.wrap(util, "_find_spec", _hiding)
    for library in SEEKERS:
        if SEEKERS[library] in sys.modules:  # it has made its look-ups already
            for name in COMPANIONS:
                if is_hidden(name, library):
                    correct_answers(name, library, patches)


def hide_rejected(answers: ModuleType, patches: Patches) -> None:
    """A library may fail beside some releases of a package, which another library may well have imported."""
    from .precheck import rejected_by

    library = answers.__name__.partition(".")[0]
    for name, fault in rejected_by(library):
        broken.remember((name, library), fault)
        if policy.allows("fallback"):
            announce(fault, name, library)
        if policy.allows("fallback") or profile_of(library).raises_at_rejected:
            correct_answers(name, library, patches)


def is_hidden(name: str, asker: str) -> bool:
    with contained(SITE, f"looking for {name}"):
        is_eligible = name.isidentifier() and name not in _NEVER_HIDDEN and name not in sys.modules
        spec = importlib.util.find_spec(name) if is_eligible and policy.is_guarded(SITE) else None
        if spec and (fault := _fault_of(name, spec, asker)):
            announce(fault, name)
            return True
    return False


def _hiding(find: Callable[..., ModuleSpec | None]) -> Callable[..., ModuleSpec | None]:
    def find_spec(*args: Any, **kwargs: Any) -> ModuleSpec | None:
        spec, name = find(*args, **kwargs), args[0] if args else kwargs.get("name", ".")
        if spec is None or "." in name or name in _NEVER_HIDDEN or name in sys.stdlib_module_names:
            return spec
        with contained(SITE, f"looking for {name}"):
            asker = _asker(sys._getframe())
            if asker != name and asker not in _NOT_SEEKING and policy.is_guarded(SITE):
                sought.add(name)
                if fault := _fault_of(name, spec, asker):
                    announce(fault, name)
                    return None
        return spec

    return find_spec


def _asker(frame: FrameType | None) -> str:
    """The top-level package that called find_spec."""
    while frame and frame.f_code.co_name == "find_spec":
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0] if frame else ""


def _fault_of(name: str, spec: ModuleSpec, asker: str) -> Fault | None:
    if name in COMPANIONS and policy.is_forced(SITE):
        return forced_fault(SITE, f"a look-up of {name}")
    fault = broken.get((name, asker))
    if not policy.allows("fallback"):  # a look-up alone is no failure, unless the library is about to raise
        return fault if profile_of(asker).raises_at_rejected else None
    if fault or name in sys.modules or not spec.origin:
        return fault
    from pathlib import Path

    from .precheck import predict_failure

    return broken.get((name, EVERYONE)) or predict_failure(name, Path(spec.origin))


def announce(fault: Fault, name: str, library: str = EVERYONE) -> None:
    who = (
        f"{library} now finds {name} absent, and goes" if library else f"look-ups now find {name} absent; libraries go"
    )
    fault.record_fallback(f"{who} on without it")


def correct_answers(name: str, library: str, patches: Patches) -> None:
    """Make a library that has already found the package find it absent."""
    may_be_imported = name in sys.modules or (name, EVERYONE) not in broken  # for these find_spec answers by itself
    if may_be_imported and importlib.util.find_spec.__module__ != __name__:
        patches.wrap(importlib.util, "find_spec", _hiding)
    if module := sys.modules.get(SEEKERS[library]):
        if vars(module).get(f"_{name}_available") is True:
            patches.set(module, f"_{name}_available", False)
        for attribute, value in list(vars(module).items()):
            if attribute.startswith("is_") and hasattr(value, "cache_clear"):
                value.cache_clear()
