"""Fixes that name this machine's own versions and folders, in the place of the catalogue's general words."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from .checks import triton_package
from .checks.survey import read_survey
from .record import Diagnosis


def with_exact_fix(diagnosis: Diagnosis) -> Diagnosis:
    fix = _FIXES[diagnosis.code]() if diagnosis.code in _FIXES else None
    return replace(diagnosis, fix=fix) if fix else diagnosis


def _reinstall_triton() -> str | None:
    survey = read_survey()
    return "\n".join(triton_package.reinstall_triton(survey)) if triton_package.wanted_release(survey) else None


def _match_triton() -> str | None:
    survey = read_survey()
    otherwise = "If that is installed already, upgrade the library that the traceback ends in."
    return (
        "\n".join([*triton_package.install_triton(survey), otherwise])
        if triton_package.wanted_release(survey)
        else None
    )


def _leave_one_triton() -> str | None:
    commands = _reinstall_triton()
    return commands and f"Rename any triton.py or triton folder of your own. If there is none:\n{commands}"


def _upgrade_triton() -> str | None:
    foreseen = (finding.diagnosis for finding in triton_package.check_assemblies(read_survey()))
    return next((diagnosis.fix for diagnosis in foreseen if diagnosis.code == "triton-too-old-for-gpu"), None)


def _clear_caches() -> str:
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    triton = os.environ.get("TRITON_CACHE_DIR") or Path(home, ".triton", "cache")
    inductor = os.environ.get("TORCHINDUCTOR_CACHE_DIR") or Path(tempfile.gettempdir(), "torchinductor_*")
    return f"Stop the job, and empty these caches, which will be built again:\n{triton}\n{inductor}"


def _install_headers() -> str | None:
    python = "{}.{}".format(*sys.version_info)
    if sys.platform == "win32":
        return f"Copy the `include` and `libs` folders of a full Python {python} into {Path(sys.executable).parent}."
    return f"Install Python's headers; on Debian and Ubuntu:\napt-get install python{python}-dev"


_FIXES: dict[str, Callable[[], str | None]] = {
    "triton-missing": _reinstall_triton,
    "triton-too-old-for-gpu": _upgrade_triton,
    "triton-version-mismatch": _match_triton,
    "triton-install-conflict": _leave_one_triton,
    "cache-corrupt": _clear_caches,
    "python-headers-missing": _install_headers,
}
