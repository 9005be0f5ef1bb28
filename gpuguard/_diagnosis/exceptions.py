"""Diagnosing an exception at run time, where a false alarm would hide the user's bug behind a fallback."""

import bisect
import itertools
import re
from dataclasses import replace

from gpuguard._core.errors import GuardError
from gpuguard._core.record import Diagnosis

from . import chains, exception_types, messages
from .catalogue import user_errors
from .catalogue.applications import callers_in
from .catalogue.entries import Weight
from .checks.machine_info import MachineInfo
from .logs import matcher
from .logs.cleaning import flatten
from .logs.ranking import rank_here
from .narrowing import narrow_down

_COMPILER_ERROR = re.compile(r": (?:fatal )?error(?: [A-Z]{1,3}\d{4})?: (.{1,200})")  # gcc, clang, tcc and MSVC


def classify(error: BaseException) -> Diagnosis | None:
    """The environment failure behind this error; None for the user's own bugs and for anything unrecognised."""
    chain = chains.links(error)
    if known := _already_diagnosed(chain):
        return known
    diagnosis = _first_certain(_matches(chain), MachineInfo())
    return diagnosis and _with_compilers_reason(diagnosis, "\n".join(chains.as_texts(chain)))


def _with_compilers_reason(diagnosis: Diagnosis, text: str) -> Diagnosis:
    """After a fallback there is no traceback to read it from."""
    reason = _COMPILER_ERROR.search(text) if diagnosis.code == "host-compile-failed" else None
    return replace(diagnosis, evidence={**diagnosis.evidence, "reason": reason[1].strip()}) if reason else diagnosis


def diagnose_error(error: BaseException) -> list[Diagnosis]:
    """Every cause that fits, also those too uncertain to fall back on."""
    chain = chains.links(error, through_any_quotation=True)
    if known := _already_diagnosed(chain):
        return [known]
    found = rank_here(_matches(chain))
    for member in chains.members(error):
        found += diagnose_error(member)
    by_code: dict[str, Diagnosis] = {}
    for diagnosis in found:
        by_code.setdefault(diagnosis.code, diagnosis)
    return list(by_code.values())


def is_the_programs_own(error: BaseException) -> bool:
    """A lack of memory, a failed assertion or a bad address on the GPU: nothing may stand in for such code."""
    chain = chains.links(error)
    return _stops_the_program(chain) or any(map(messages.Message(*user_errors.FATAL).is_in, chains.as_texts(chain)))


def _already_diagnosed(chain: list[BaseException]) -> Diagnosis | None:
    guard_errors = (link.diagnosis for link in chain if isinstance(link, GuardError))
    return None if _stops_the_program(chain) else next(guard_errors, None)


def _stops_the_program(chain: list[BaseException]) -> bool:
    # Inductor also calls a lack of shared memory OutOfMemoryError.
    return any(
        isinstance(link, MemoryError)
        or not isinstance(link, Exception)
        or (type(link).__name__ == "OutOfMemoryError" and not messages.OUT_OF_SHARED_MEMORY.is_in(link))
        for link in chain
    )


def _matches(chain: list[BaseException]) -> list[matcher.Match]:
    if _stops_the_program(chain):
        return []
    texts = chains.as_texts(chain)
    ends = list(itertools.accumulate(len(flatten(text)) + 1 for text in texts))

    def admit(codes: tuple[str, ...], place: int, before: str) -> tuple[str, ...]:
        link = chain[::-1][min(bisect.bisect_left(ends, place), len(ends) - 1)]
        return tuple(code for code in codes if exception_types.fits(link, code, before))

    scanned = matcher.scan(["\n".join(texts)], admit)
    if scanned.shows_user_error:
        return []
    # A warning that an error merely quotes, as in a child process's output, is not why it was raised.
    is_a_warning = isinstance(chain[-1], Warning)
    matches = [match for match in scanned.matches if is_a_warning or match.weight == Weight.FAILURE]
    if library := chains.operator_library(chain[-1]):
        named = {"library": library, **callers_in(library.lower())}
        return [replace(match, evidence={**named, **match.evidence}) for match in matches]
    return matches


def _first_certain(matches: list[matcher.Match], here: MachineInfo) -> Diagnosis | None:
    for match in matches:
        diagnoses, is_confirmed = narrow_down(match, here)
        if is_confirmed or not match.needs_facts:
            return diagnoses[0]
    return None
