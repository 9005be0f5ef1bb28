"""Giving this process what a developer prompt would have given it."""

import functools
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gpuguard._core import policy
from gpuguard._core.containment import contained
from gpuguard._core.ladder import Fault
from gpuguard._diagnosis.catalogue import describe
from gpuguard._machine import programs
from gpuguard._machine.host import find_vcvars

_SCRIPT_SECONDS = 120
_SEARCH_PATHS = ("PATH", "INCLUDE", "LIB", "LIBPATH")
_TOOLS = ("cl.exe", "rc.exe")  # a prompt also brings CMake, Git and more, which must not hide the user's own


@dataclass(frozen=True)
class Installation:
    script: Path
    folders: Mapping[str, list[str]]  # by variable


def enter(code: str, site: policy.Site, cause: Exception | None = None) -> bool:
    """Put an installed MSVC on the search paths, or raise in strict mode. False: there is none, or it is there."""
    installation = None
    if sys.platform == "win32" and policy.is_guarded(site):
        with contained(site, "looking for MSVC"):
            installation = find_installation()
    additions = {name: _absent(name, folders) for name, folders in installation.folders.items()} if installation else {}
    if not installation or not any(additions.values()):
        return False
    summary = "MSVC is installed, but this job did not start from its developer prompt."
    fix = 'Start the job from the "x64 Native Tools Command Prompt".'
    diagnosis = describe(code, summary=summary, fix=fix, script=installation.script)
    fault = Fault(diagnosis, site, "looking for a compiler", type(cause) if cause else RuntimeError)
    fault.record_repair("repaired by adding MSVC's folders to PATH, INCLUDE and LIB; the compiled code runs", cause)
    for name, folders in additions.items():
        if folders:
            os.environ[name] = os.pathsep.join(filter(None, [*folders, os.environ.get(name)]))
    return True


def _absent(name: str, folders: list[str]) -> list[str]:
    return [folder for folder in folders if folder not in os.environ.get(name, "").split(os.pathsep)]


@functools.cache
def find_installation() -> Installation | None:
    if (script := find_vcvars()) is None:
        return None
    shell = Path(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32", "cmd.exe")
    env = {**os.environ, "VSCMD_SKIP_SENDTELEMETRY": "1"}
    # Run from its own folder, so that cmd has no path to misread.
    command: list[str | Path] = [shell, "/d", "/c", rf".\{script.name}", "&&", "set"]
    done = programs.run(command, _SCRIPT_SECONDS, env, str(script.parent), programs.CONSOLE_ENCODING)
    variables = {name.upper(): value for name, _, value in (line.partition("=") for line in done.output.splitlines())}
    folders = {name: list(filter(os.path.isdir, variables.get(name, "").split(os.pathsep))) for name in _SEARCH_PATHS}
    folders["PATH"] = [
        folder
        for folder in folders["PATH"]
        if os.path.isabs(folder) and any(Path(folder, tool).is_file() for tool in _TOOLS)
    ]
    return Installation(script, folders) if folders["PATH"] and folders["INCLUDE"] else None
