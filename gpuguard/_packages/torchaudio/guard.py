"""From 2.9 torchaudio reads and writes through torchcodec, and its error names neither a release nor FFmpeg's."""

import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import Any

from gpuguard._core.ladder import is_diagnosed
from gpuguard._core.patches import Patches
from gpuguard._core.record import Diagnosis
from gpuguard._packages.profile import SITE


def explain_failures(bridge: ModuleType, patches: Patches) -> None:
    """torchaudio takes the two functions by name: later, or already if it was imported before gpuguard."""
    for module in (bridge, sys.modules["torchaudio"]):
        for name in ("load_with_torchcodec", "save_with_torchcodec"):
            if name in vars(module):
                patches.wrap(module, name, _explaining)


def _explaining(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def explaining(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except (ImportError, OSError, RuntimeError) as error:
            from gpuguard._recovery import find_fault

            where = f"torchaudio.{function.__name__.partition('_')[0]}"
            if not is_diagnosed(error) and (fault := find_fault(error, SITE, where, _diagnose)):
                fault.give_up(error, "nothing can stand in for torchcodec")
            raise

    return explaining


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
