"""An import that has failed: of a companion itself, or of a library's module that imports one."""

import sys
import traceback
from collections.abc import Iterator
from types import ModuleType

from gpuguard._core import policy
from gpuguard._core.errors import GuardError, guard_error
from gpuguard._core.imports import FailedImport
from gpuguard._core.ladder import Fault, add_note, is_diagnosed
from gpuguard._core.patches import Patches
from gpuguard._core.record import Diagnosis
from gpuguard._core.render import render
from gpuguard._core.state import BoundedCache
from gpuguard._diagnosis.checks import installed
from gpuguard._diagnosis.checks.misfits import Misfit
from gpuguard._diagnosis.runtime import find_cause
from gpuguard._packages import COMPANIONS, profile_of
from gpuguard._packages.profile import SITE

from . import SEEKERS, lookups, precheck
from .handlers import is_ready_only_for_absence
from .memory import EVERYONE, broken, sought

_LONGEST_CHAIN = 16
_rerun: BoundedCache[tuple[str, str], bool] = BoundedCache()


def explain(failure: FailedImport, patches: Patches) -> None:
    """The import of a companion still raises, with its diagnosis; as an ImportError where only that is handled."""
    name, error = failure.name.partition(".")[0], failure.error
    if not policy.is_guarded(SITE) or is_diagnosed(error) or not (fault := _fault(name, error, EVERYONE)):
        return
    if failure.name == name:
        broken.remember((name, EVERYONE), fault)
    if policy.allows("fallback") and is_ready_only_for_absence(error):
        lookups.announce(fault, name)
        raise guard_error(fault.diagnosis, render(fault.diagnosis), ModuleNotFoundError) from error
    if policy.allows("fallback") and _is_inside_a_librarys_import():  # which may yet go on without it
        add_note(error, render(fault.diagnosis, where=fault.where))
    else:
        fault.give_up(error, f"nothing can stand in for {name}")


def import_without_culprit(failure: FailedImport, patches: Patches) -> ModuleType | None:
    """Hide the package that a library found and then failed to import, and run the library's module again.

    Python does the same with a module whose import is tried a second time. Where the module needs the package
    unconditionally it fails again, and the module that imported it has its turn.
    """
    library, error, hidden = failure.name.partition(".")[0], failure.error, {}
    while failure.module is not None and policy.is_guarded(SITE):
        name = _culprit(error)
        if name is None or (failure.name, name) in _rerun or not (fault := _fault(name, error, library)):
            return None
        if not policy.allows("fallback"):
            if not isinstance(error, GuardError):
                fault.check_allowed("fallback", error)
            return None
        _rerun.remember((failure.name, name), True)
        hidden[name] = broken.remember((name, library), fault)
        lookups.correct_answers(name, library, patches)
        try:
            failure.loader.exec_module(failure.module)
        except Exception as next_error:
            error = next_error
        else:
            for name, fault in hidden.items():
                lookups.announce(fault, name)
            return failure.module
    return None


def _is_inside_a_librarys_import() -> bool:
    importing = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "<module>")
    return any(str(frame.f_globals.get("__name__")).partition(".")[0] in SEEKERS for frame in importing)


def _culprit(error: BaseException) -> str | None:
    """The optional package whose import raised this error, or lacked a name that was asked of it."""
    optional = {*sought, *COMPANIONS}
    for link in _chain(error):
        frames = (frame for frame, _ in traceback.walk_tb(link.__traceback__) if frame.f_code.co_name == "<module>")
        modules = [str(frame.f_globals.get("__name__")) for frame in frames]
        if isinstance(link, ImportError) and link.name and link.name.partition(".")[0] in sys.modules:
            modules.append(link.name)
        packages = (module.partition(".")[0] for module in modules)
        if name := next((package for package in packages if package in optional), None):
            return name
    return None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_LONGEST_CHAIN):
        if error is not None:
            yield error
            error = error.__cause__ or error.__context__


def _fault(name: str, error: Exception, library: str) -> Fault | None:
    """A package that was imported by half fails differently the second time, so the first diagnosis stands."""
    known = broken.get((name, library)) or broken.get((name, EVERYONE))
    diagnosis = known.diagnosis if known else _diagnose(name, error, library)
    return Fault(diagnosis, SITE, f"import {name}", type(error)) if diagnosis else None


def _diagnose(name: str, error: Exception, library: str) -> Diagnosis | None:
    root = list(_chain(error))[-1]
    if isinstance(root, MemoryError) or _is_an_absent_dependency(root):
        return None
    words = f"{type(root).__name__}: {root}".strip().splitlines()[0]
    package, torch = installed.installed_package(name), installed.installed_torch()
    misfit = precheck.suspect(package, torch) if package and torch else None
    if misfit := misfit or installed.rejection(name, library):
        return installed.diagnose(misfit, words)
    cause = find_cause(error, SITE)
    if package is None or torch is None:
        return cause
    summary = f"{package.name} {package.version} cannot be imported beside torch {torch.version}."
    if cause is None and (code := profile_of(name).misfit_code) and _lacks_a_name(root, ("torch", name)):
        return installed.diagnose(Misfit(code, package, summary, is_predicted=False), words)
    if cause and cause.code == "extension-abi-mismatch":
        return installed.diagnose(Misfit(cause.code, package, summary, words, is_predicted=False))
    return cause


def _is_an_absent_dependency(error: BaseException) -> bool:
    """Such as Pillow: whatever else is wrong with the package, that is not why this import failed."""
    name = error.name or "" if isinstance(error, ModuleNotFoundError) else ""
    return name.isidentifier() and name not in COMPANIONS


def _lacks_a_name(error: BaseException, packages: tuple[str, ...]) -> bool:
    if isinstance(error, AttributeError):
        module = error.obj.__name__ if isinstance(error.obj, ModuleType) else ""
    else:
        module = error.name or "" if isinstance(error, ImportError) else ""
    return module.partition(".")[0] in packages
