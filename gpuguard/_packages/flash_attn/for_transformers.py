"""A transformers model that is told to use a FlashAttention which is absent.

The model keeps its flash code path, and that path gets our functions; where it cannot, the error stands. A switch to
"sdpa" would change results: that path ignores a soft cap, and lets a packed batch's documents attend to each other.
"""

from __future__ import annotations

import functools
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from gpuguard._core import policy
from gpuguard._core.containment import contained
from gpuguard._core.ladder import CannotApply, Fault, is_diagnosed
from gpuguard._core.parameters import Parameter
from gpuguard._core.patches import Patches

_SITE = "flash_attn"
_UTILITIES = "transformers.modeling_flash_attention_utils"
_REQUEST = re.compile(r"(?:paged\|)?(?P<plain>flash_attention_(?P<version>[23]))")
_SERVED = "the model's FlashAttention calls run on torch's own attention"

_served: set[str] = set()  # "2" or "3"


def patch(modeling: ModuleType, patches: Patches) -> None:
    model, utilities = modeling.PreTrainedModel, sys.modules.get(_UTILITIES)
    if hasattr(model, "_check_and_enable_flash_attn_2"):  # up to 4.53
        patches.wrap(model, "_check_and_enable_flash_attn_2", _guard_enabling)
    for name in ("_check_and_adjust_attn_implementation", "get_correct_attn_implementation"):
        if inspect.isfunction(vars(model).get(name)):
            patches.wrap(model, name, functools.partial(_guard_choice, modeling))
    if utilities and hasattr(utilities, "_lazy_imports"):
        patches.wrap(utilities, "_lazy_imports", functools.partial(_guard_lazy_imports, utilities))


def _guard_choice(modeling: ModuleType, choose: Callable[..., str]) -> Callable[..., str]:
    request = Parameter(choose, list(inspect.signature(choose).parameters)[1], 1)

    @functools.wraps(choose)
    def guarded(*args: Any, **kwargs: Any) -> str:
        try:
            return choose(*args, **kwargs)
        except (ImportError, ValueError) as error:
            with contained(_SITE, "choosing a model's attention"):
                if chosen := _choose(modeling, type(args[0]), request.value(args, kwargs), error):
                    return chosen
            raise

    return guarded


def _choose(modeling: ModuleType, model: type, request: object, error: Exception) -> str | None:
    found = _REQUEST.fullmatch(request) if isinstance(request, str) else None
    if found is None:
        return None
    # Some releases know the paged form, later ones drop its prefix, and earlier ones reject it with a ValueError.
    is_known = request in modeling.ALL_ATTENTION_FUNCTIONS
    if (is_known or isinstance(error, ImportError)) and _take_over(model, found["version"], error):
        return found[0] if is_known else found["plain"]
    return None


def _guard_enabling(method: Any) -> Any:
    enable = method.__func__
    configuration = Parameter(enable, "config", 1)

    @functools.wraps(enable)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return enable(*args, **kwargs)
        except (ImportError, ValueError) as error:
            with contained(_SITE, "choosing a model's attention"):
                if _take_over(args[0], "2", error):
                    config = configuration.value(args, kwargs)
                    config._attn_implementation = "flash_attention_2"
                    return config
            raise

    return classmethod(guarded)


def _take_over(model: type, version: str, error: Exception) -> bool:
    """Whether the model's flash code path now has our functions."""
    if not _is_only_the_package_missing(model, version, error):
        return False
    from gpuguard._attention.package_faults import announce

    from . import model_files
    from .stand_ins import why_missing

    diagnosis, where = why_missing(is_flash_3=version == "3")(), f"{model.__name__} with flash_attention_{version}"
    fault, utilities = Fault(diagnosis, _SITE, where, type(error)), _utilities()
    shared = [utilities] if utilities and not hasattr(utilities, "_lazy_imports") else []  # from 4.43 to 4.53
    if not policy.is_forced(_SITE):
        fault.check_allowed("fallback", error)
    try:
        model_files.serve([*shared, *model_files.files_of(model)], model, version)
    except CannotApply as reason:
        fault.give_up(error, f"its flash code cannot be served: {reason}")
        return False
    _served.add(version)
    if load := getattr(utilities, "lazy_import_flash_attention", None):
        vars(utilities)["_loaded_implementation"] = None  # an attempt that failed may count as loaded
        afresh = {"force_import": True} if "force_import" in inspect.signature(load).parameters else {}
        load(f"flash_attention_{version}", **afresh)
    announce(diagnosis, _SITE, where, _SERVED, error)
    return True


def _utilities() -> ModuleType | None:
    """Releases before 4.43 have none, and up to 4.52 only a model that has found the package imports it."""
    return importlib.import_module(_UTILITIES) if importlib.util.find_spec(_UTILITIES) else None


def _is_only_the_package_missing(model: type, version: str, error: Exception) -> bool:
    if is_diagnosed(error) or not policy.is_guarded(_SITE):
        return False
    is_supported = getattr(model, "_supports_flash_attn", False) or getattr(model, "_supports_flash_attn_2", False)
    fitting = getattr(model, "_compatible_flash_implementations", None)  # a model that needs a kernel's own options
    if not is_supported or (fitting is not None and f"flash_attention_{version}" not in fitting):
        return False
    return not getattr(sys.modules["transformers.utils"], f"is_flash_attn_{version}_available")()


def _guard_lazy_imports(utilities: ModuleType, load: Callable[..., Any]) -> Callable[..., Any]:
    request = Parameter(load, next(iter(inspect.signature(load).parameters)), 0)

    @functools.wraps(load)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        found = _REQUEST.fullmatch(str(request.value(args, kwargs)))
        if not (found and found["version"] in _served and policy.is_guarded(_SITE)):
            return load(*args, **kwargs)
        from .model_files import as_if_installed

        with as_if_installed(found["version"], utilities):  # it imports what this release needs, in its own order
            return load(*args, **kwargs)

    return guarded
