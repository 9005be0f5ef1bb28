"""The diagnoses of a CUDA library that the loader takes from the wrong place, or does not find."""

import os
from collections.abc import Sequence
from pathlib import PurePath

from gpuguard._core.fixes import Manual, SetVariable, Step
from gpuguard._core.record import Diagnosis
from gpuguard._diagnosis.catalogue import describe
from gpuguard._diagnosis.commands import Shell
from gpuguard._machine.cuda_wheels import Shadowed


def diagnose_shadowed(shadowed: Sequence[Shadowed], path: Sequence[str], shell: Shell) -> Diagnosis:
    first, culprits = shadowed[0], {each.other.parent for each in shadowed}
    kept = ":".join(entry for entry in path if PurePath(entry) not in culprits)
    return describe(
        "cuda-library-conflict",
        summary=f"LD_LIBRARY_PATH puts a {first.own.name} ahead of torch's own that {first.why}.",
        fix=shell.fix(SetVariable("LD_LIBRARY_PATH", kept or None)),
        folder=first.other.parent,
        libraries=" ".join(each.own.name for each in shadowed),
    )


def diagnose_unfound(libraries: Sequence[PurePath], user: str, path: Sequence[str], shell: Shell) -> Diagnosis:
    """For libraries that are installed as wheels, where nothing looks for them."""
    folders = list(dict.fromkeys(os.fspath(library.parent) for library in libraries))
    step: Step = SetVariable("LD_LIBRARY_PATH", ":".join([*folders, *path]))
    if shell.is_windows:
        step = Manual(f"Put this at the front of PATH: {';'.join(folders)}")
    summary = f"{user} needs {libraries[0].name}, which is installed as a wheel where the loader does not look first."
    return describe("cuda-library-conflict", summary=summary, fix=shell.fix(step), library=libraries[0])
