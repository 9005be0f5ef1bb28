"""Every code, and the diagnosis that it gives. A family's module has a TITLE, its CAUSES and their PATTERNS."""

import importlib
import sys
import traceback
from pathlib import Path

from gpuguard._core.containment import contained
from gpuguard._core.fixes import Fix, Manual
from gpuguard._core.record import Diagnosis, Severity
from gpuguard._diagnosis.commands import Advice, Shell, this_shell
from gpuguard._diagnosis.phrases import fold
from gpuguard._diagnosis.redundant_steps import without_redundant
from gpuguard._machine.packages import installed_version, package_folder
from gpuguard._machine.torch_build import read_build
from gpuguard._packages import PROFILES

from .advice import ASK_THE_DOCTOR
from .applications import callers_in, with_switch
from .entries import Cause, ErrorPattern, Evidence

# Of two patterns that match at one place, a package's own counts, and then that of the earlier family.
_FAMILY_NAMES = (
    "attention_packages",
    "nvcc",
    "triton_compiler",
    "ptxas",
    "triton_package",
    "triton_releases",
    "caches",
    "host_compilers",
    "platforms",
    "attention",
    "torch_build",
    "cuda_libraries",
    "extensions",
    "unbuilt",
    "cuda_runtime",
    "driver",
    "ptx_jit",
    "guard",
)
_MODULES = [
    *filter(None, (profile.part("causes") for profile in PROFILES)),
    *(importlib.import_module(f"{__name__}.{name}") for name in _FAMILY_NAMES),
]

FAMILIES: dict[str, tuple[Cause, ...]] = {each.TITLE: each.CAUSES for each in _MODULES if getattr(each, "CAUSES", ())}
CAUSES = {cause.code: cause for family in FAMILIES.values() for cause in family}
PATTERNS: tuple[ErrorPattern, ...] = tuple(pattern for module in _MODULES for pattern in module.PATTERNS)

_OWN_FOLDER = str(Path(__file__).parents[2])
_NOTHING_LEFT = "The usual fix is in place already. Run `gpuguard doctor --probe` to see what still fails."


def describe(
    code: str,
    *,
    summary: str | None = None,
    fix: str | None = None,
    severity: Severity | None = None,
    **evidence: object,
) -> Diagnosis:
    """A diagnosis with the catalogue's words, where none are given. Empty evidence is left out.

    `fix` comes from `Shell.fix`; plain text is one step by hand.
    """
    if code not in CAUSES:
        raise ValueError(f"{code!r} is not a code in the catalogue")
    cause = CAUSES[code]
    found = {name: str(value) for name, value in evidence.items() if value is not None and value != ""}
    return Diagnosis(code, severity or cause.severity, summary or cause.summary, found, _fix_here(cause, found, fix))


def general_fix(cause: Cause, shell: Shell, evidence: Evidence) -> Fix:
    """The fix as far as the evidence settles it, without a look at any machine."""
    tailored: Advice = ()
    if cause.tailored_fix:
        tailored = [ASK_THE_DOCTOR]
        with contained("diagnosis", "working out the fix"):
            tailored = cause.tailored_fix(evidence, shell)
    return shell.fix(*tailored, *(cause.windows if shell.is_windows else cause.linux), *cause.fix, is_exact=False)


def _fix_here(cause: Cause, evidence: Evidence, fix: str | None) -> str:
    """In a running job, the stack shows the application and the package that met the fault."""
    if cause.avoidable or cause.tailored_fix:
        paths = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)]
        stack = " ".join(path for path in reversed(paths) if not path.startswith(_OWN_FOLDER))
        evidence = {**callers_in(fold(stack)), **evidence}
    if not fix:
        folder = package_folder("torch") if cause.tailored_fix else None
        if build := read_build(folder) if folder else None:
            evidence = {**evidence, "torch": build.version}
        if version := installed_version(evidence["package"]) if evidence.get("package") else None:
            evidence = {**evidence, "installed": version}
        shell = this_shell()
        steps = without_redundant(general_fix(cause, shell, evidence).steps)
        fix = shell.fix(*(steps or [Manual(_NOTHING_LEFT)]), is_exact=False)
    return with_switch(fix, cause, evidence, getattr(sys, "argv", ()))
