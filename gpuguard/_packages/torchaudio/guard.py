"""From 2.9 torchaudio reads and writes through torchcodec. Where that does not load, `codec` takes its place."""

import builtins
import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable
from dataclasses import replace
from types import FunctionType, ModuleType
from typing import Any

from gpuguard._core import policy
from gpuguard._core.ladder import CannotApply, Detour, Fault
from gpuguard._core.patches import Patches
from gpuguard._core.record import Diagnosis
from gpuguard._core.state import BoundedCache
from gpuguard._packages.profile import SITE

from . import CODECS

_HOW = "torchaudio reads and writes through PyAV or soundfile instead; a lossy file that it writes has their coder"
_faults: BoundedCache[Callable[..., Any], Fault] = BoundedCache()


def patch(bridge: ModuleType, patches: Patches) -> None:
    """torchaudio takes the two functions by name: later, or already if it was imported before gpuguard."""
    for module in (bridge, sys.modules["torchaudio"]):
        for name in ("load_with_torchcodec", "save_with_torchcodec"):
            if name in vars(module):
                patches.wrap(module, name, _guard)


def _guard(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        stand_in = Detour("fallback", _HOW, lambda: _with_our_codec(function, args, kwargs))
        if known := policy.is_guarded(SITE) and _faults.get(function):
            return known.work_around(stand_in)
        try:
            return function(*args, **kwargs)
        except (ImportError, OSError, RuntimeError) as error:
            from gpuguard._recovery import recover

            if "torchcodec" in sys.modules:  # it has loaded, so the file is to blame
                raise
            where = f"torchaudio.{function.__name__.partition('_')[0]}"
            memory = (_faults, function) if any(map(importlib.util.find_spec, CODECS)) else None
            return recover(error, SITE, where, stand_in, diagnose=_diagnose, memory=memory)

    return guarded


def _with_our_codec(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """torchaudio's own function, with its checks and warnings. Only to this copy of it is torchcodec importable."""
    from . import codec

    def import_ours(name: str, *rest: Any, **named: Any) -> Any:
        return codec if name.startswith("torchcodec") else __import__(name, *rest, **named)

    codec.library()
    function = inspect.unwrap(function)
    scope = function.__globals__ | {"__builtins__": vars(builtins) | {"__import__": import_ours}}
    try:
        return FunctionType(function.__code__, scope, argdefs=function.__defaults__)(*args, **kwargs)
    except RuntimeError as error:  # it wraps whatever the codec raises
        if isinstance(error.__cause__, CannotApply):
            raise error.__cause__ from None
        raise


def _diagnose(error: Exception) -> Diagnosis | None:
    """The error must show that torchcodec did not load: a file that is missing or corrupt is the user's affair."""
    from gpuguard._diagnosis.checks import installed
    from gpuguard._diagnosis.checks.misfits import find_misfit, missing_need
    from gpuguard._diagnosis.runtime import find_cause

    torch, torchaudio = installed.installed_torch(), installed.installed_package("torchaudio")
    torchcodec, cause = installed.installed_package("torchcodec"), find_cause(error, SITE)
    if not (torch and torchaudio and (cause or isinstance(error, ImportError))):
        return cause
    misfit = find_misfit(torchcodec, torch) if torchcodec else missing_need(replace(torchaudio, needs="torchcodec"))
    return installed.diagnose(misfit) if misfit else cause
