"""`gpuguard.diagnose`. The catalogue and its rules are loaded on first use, to keep `import gpuguard` light."""

from gpuguard._core.record import Diagnosis


def diagnose(failure: BaseException | str | bytes, /) -> list[Diagnosis]:
    """Name the toolchain faults behind an exception or in a log's text, most likely first.

    For an exception, this machine's facts decide between the causes that fit. Text is read alone, since it may come
    from another machine. The list is empty for the program's own bugs and for anything unrecognised.
    """
    from .logs import decoding, matcher, ranking

    if isinstance(failure, BaseException):
        from .changed_torch import behind_failed_import
        from .exceptions import diagnose_error

        return [changed] if (changed := behind_failed_import(failure)) else diagnose_error(failure)
    if not isinstance(failure, str | bytes):
        raise TypeError(f"diagnose() takes an exception or the text of a log, not {type(failure).__name__}")
    pieces = [failure] if isinstance(failure, str) else decoding.decode([failure])
    return ranking.rank(matcher.scan(pieces).matches)
