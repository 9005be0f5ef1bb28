"""Show what is installed, and predict what will work, be repaired or fall back.

The exit status is 1 if something will fail without the guard or a check crashed, 0 if not, and 2 on a usage error.
"""

import argparse
import atexit
import gc

from gpuguard import _lifecycle

from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    if _lifecycle.is_command:
        gc.disable()  # the process is short, and collecting would take a tenth of its time
        atexit.register(gc.freeze)
    from gpuguard._doctor.predictions import ROWS

    parser.add_argument(
        "--probe",
        nargs="*",
        choices=ROWS,
        type=str.lower,
        metavar="FEATURE",
        help=f"also run real kernels and check their values: for all, or for some of {', '.join(ROWS)}",
    )
    options.add_forms_and_timeout(parser, 180, "for each probe")
    options.add_python(parser)


def main(arguments: argparse.Namespace) -> int:
    from gpuguard._doctor import report

    result = report.examine(arguments.probe, arguments.timeout)
    if arguments.json or arguments.markdown:
        from gpuguard._doctor import documents

        print(documents.as_json_text(result) if arguments.json else documents.as_markdown(result))
    else:
        from gpuguard._doctor import terminal

        terminal.show(terminal.blocks_of(result))
    return int(result.will_fail or result.is_incomplete)
