"""A bug in gpuguard must not become the user's failure."""

import contextlib
import os
import traceback
from collections.abc import Iterator

from .errors import GuardError
from .ladder import Fault
from .record import Diagnosis

RAISE_OWN_BUGS = "_GPUGUARD_RAISE_OWN_BUGS"  # our tests set this


@contextlib.contextmanager
def contained(site: str, step: str, *, passing: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Log and skip a step of our own that fails. Never put the user's code, or the guarded call, inside."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (GuardError, *passing)):
            raise
        log_own_bug(error, site, step)


def log_own_bug(error: Exception, site: str, step: str) -> Diagnosis:
    """What `contained` does with an error, for a hot path that has its own `except` so as to enter no frame."""
    if os.environ.get(RAISE_OWN_BUGS):
        raise error
    frame = traceback.extract_tb(error.__traceback__)[-1]
    evidence = {
        "error": repr(error),
        "at": f"{os.path.basename(frame.filename)}:{frame.lineno}",
        "traceback": "\n" + "".join(traceback.format_exception(error, chain=False)).rstrip(),
    }
    diagnosis = Diagnosis(
        "guard-error",
        "warning",
        "A step of gpuguard failed, through a bug of its own or a library whose internals have moved.",
        evidence,
        "Upgrade gpuguard. If that does not help, report this message with the output of `gpuguard doctor`.",
    )
    Fault(diagnosis, site, step).warn("skipped that step; the job goes on without it")
    return diagnosis
