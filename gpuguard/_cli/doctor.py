"""Show what is installed, and predict what will work, be repaired or fall back.

The exit status is 1 if something will fail without the guard or a check crashed, 0 if not, and 2 on a usage error.
"""

import argparse
import atexit
import gc
import math

from gpuguard import _lifecycle

from . import options


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return seconds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    if _lifecycle.is_command:
        gc.disable()  # the process is short, and collecting would take a tenth of its time
        atexit.register(gc.freeze)
    from gpuguard._doctor.predictions import ROWS

    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--markdown", action="store_true", help="print Markdown for a bug report, without user names")
    parser.add_argument(
        "--probe",
        nargs="*",
        choices=ROWS,
        type=str.lower,
        metavar="FEATURE",
        help=f"also run real kernels and check their values: for all, or for some of {', '.join(ROWS)}",
    )
    parser.add_argument(
        "--timeout", type=_seconds, default=180, metavar="SECONDS", help="for each probe (default: 180)"
    )
    options.add_python(parser)


def main(arguments: argparse.Namespace) -> int:
    from gpuguard._doctor import report

    result = report.examine(arguments.probe, arguments.timeout)
    if arguments.json or arguments.markdown:
        from gpuguard._doctor import documents

        print(documents.as_json_text(result) if arguments.json else documents.as_markdown(result))
    else:
        from gpuguard._doctor import terminal

        terminal.show(result)
    return int(result.will_fail or result.is_incomplete)
