"""Break the toolchain in child processes, and check what the guard then computes on this machine's card.

It needs no network and changes nothing outside a temporary folder. The exit status is 1 if a check failed or none could
run, 0 if not, and 2 on a usage error.
"""

import argparse

from gpuguard._doctor.progress import showing_progress
from gpuguard._selftest import checks, documents, runner

from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "only",
        metavar="NAME",
        nargs="*",
        type=str.lower,
        help="only this group, site or check: forced, triton, forced/triton",
    )
    options.add_forms_and_timeout(parser, runner.DEFAULT_SECONDS, "for all checks; those not reached are skipped")
    parser.set_defaults(usage_error=parser.error)


def main(arguments: argparse.Namespace) -> int:
    try:
        chosen = checks.select(arguments.only)
    except ValueError as error:
        arguments.usage_error(str(error))
    with showing_progress(len(chosen), "checks") as progress:
        report = runner.run_checks(chosen, arguments.timeout, progress)
    if arguments.json:
        print(documents.as_json_text(report))
    elif arguments.markdown:
        print(documents.as_markdown(report))
    else:
        documents.show(report)
    return int(report.count("failed") > 0 or report.count("skipped") == len(chosen))
