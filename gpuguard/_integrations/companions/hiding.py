"""A package that cannot be imported is absent to whoever probes for it.

transformers, diffusers, peft, accelerate and others ask `importlib.util.find_spec`, and later import what it found.
An import statement does not go through that function, so the program's own import is left as it is.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

from gpuguard._core import policy
from gpuguard._core.containment import contained
from gpuguard._core.ladder import Fault, forced_fault
from gpuguard._core.parameters import Parameter
from gpuguard._core.patches import Patches

from . import COMPANIONS, PROBING_LIBRARIES, SITE
from .memory import EVERYONE, broken, probed

_NEVER_HIDDEN = frozenset({"torch", "triton", "gpuguard", "flash_attn", "sageattention", *PROBING_LIBRARIES})
_NOT_PROBING = ("gpuguard", "runpy", "pkgutil", "torch")  # they want a package's files, and Dynamo its folder
_ANSWERS = ("utils.import_utils", "import_utils", "utils.imports")  # where those libraries keep what they found


def watch_probes(util: ModuleType, patches: Patches) -> None:
    # The function behind find_spec also serves those who took that by name, and Dynamo knows find_spec by identity.
    patches.wrap(util, "_find_spec", _hiding)
    for library in PROBING_LIBRARIES:
        if _answer_modules(library):  # it has made its probes already
            for name in COMPANIONS:
                if _is_hidden(name, library):
                    correct_answers(name, library, patches)


def watch_lightnings_probes(imports: ModuleType, patches: Patches) -> None:
    """Lightning and torchmetrics go by a package's metadata, and ask find_spec only where it has none."""

    def make(read_version: Callable[..., str]) -> Callable[..., str]:
        distribution = Parameter(read_version, "distribution_name", 0)

        def version(*args: Any, **kwargs: Any) -> str:
            name = distribution.value(args, kwargs)
            if isinstance(name, str) and _is_hidden(name.replace("-", "_"), "lightning_utilities"):
                raise imports.PackageNotFoundError(name)
            return read_version(*args, **kwargs)

        return version

    if hasattr(imports, "_version"):  # old releases use pkg_resources
        patches.wrap(imports, "_version", make)


def hide_rejected_torchao(answers: ModuleType, patches: Patches) -> None:
    """peft and diffusers each fail beside some releases of torchao, which transformers may well have imported."""
    from .precheck import check_torchao_for

    library = answers.__name__.partition(".")[0]
    if fault := check_torchao_for(library):
        broken.remember(("torchao", library), fault)
        if policy.allows("fallback"):
            announce(fault, "torchao", library)
        if policy.allows("fallback") or library == "peft":
            correct_answers("torchao", library, patches)


def _is_hidden(name: str, asker: str) -> bool:
    with contained(SITE, f"probing for {name}"):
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
        with contained(SITE, f"probing for {name}"):
            asker = _asker(sys._getframe())
            if asker != name and asker not in _NOT_PROBING and policy.is_guarded(SITE):
                probed.add(name)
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
        return forced_fault(SITE, f"a probe for {name}")
    fault = broken.get((name, asker))
    if not policy.allows("fallback"):  # a probe alone is no failure, except peft's, which is about to raise
        return fault if (name, asker) == ("torchao", "peft") else None
    if fault or name in sys.modules or not spec.origin:
        return fault
    from .precheck import predict_failure

    return broken.get((name, EVERYONE)) or predict_failure(name, spec.origin)


def announce(fault: Fault, name: str, library: str = EVERYONE) -> None:
    who = f"{library} now finds {name} absent, and goes" if library else f"probes now find {name} absent; libraries go"
    fault.record_fallback(f"{who} on without it")


def correct_answers(name: str, library: str, patches: Patches) -> None:
    """Make a library that has already found the package find it absent."""
    may_be_imported = name in sys.modules or (name, EVERYONE) not in broken  # for these find_spec answers by itself
    if may_be_imported and importlib.util.find_spec.__module__ != __name__:
        patches.wrap(importlib.util, "find_spec", _hiding)
    for module in _answer_modules(library):
        if vars(module).get(f"_{name}_available") is True:
            patches.set(module, f"_{name}_available", False)
        for attribute, value in list(vars(module).items()):
            if attribute.startswith("is_") and hasattr(value, "cache_clear"):
                value.cache_clear()


def _answer_modules(library: str) -> list[ModuleType]:
    return list(filter(None, (sys.modules.get(f"{library}.{name}") for name in _ANSWERS)))
