"""Break the toolchain in child processes, and check what the guard then computes on this machine's card.

It needs no network and changes nothing outside a temporary folder. The exit status is 1 if a check failed or none could
run, 0 if not, and 2 on a usage error.
"""

import argparse
import contextlib
import math
import sys
from collections.abc import Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from gpuguard._selftest import checks, documents, runner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "only",
        metavar="NAME",
        nargs="*",
        type=str.lower,
        help="only this group, site or check: forced, triton, forced/triton",
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--markdown", action="store_true", help="print Markdown for an issue, without user names")
    parser.add_argument(
        "--timeout",
        type=float,
        default=runner.DEFAULT_SECONDS,
        metavar="SECONDS",
        help="for all checks together; those not reached are skipped (default: %(default)s)",
    )
    parser.set_defaults(usage_error=parser.error)


def main(arguments: argparse.Namespace) -> int:
    if not 0 < arguments.timeout < math.inf:
        arguments.usage_error(f"argument --timeout: {arguments.timeout:g} is not a positive number of seconds")
    try:
        chosen = checks.select(arguments.only)
    except ValueError as error:
        arguments.usage_error(str(error))
    with _showing_progress(len(chosen)) as progress:
        report = runner.run_checks(chosen, arguments.timeout, progress)
    if arguments.json:
        print(documents.as_json_text(report))
    elif arguments.markdown:
        print(documents.as_markdown(report))
    else:
        documents.show(report)
    return int(report.count("failed") > 0 or report.count("skipped") == len(chosen))


@contextlib.contextmanager
def _showing_progress(total: int) -> Iterator[runner.Progress]:
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda done, doing: print(f"{done} of {total} checks done; now {doing}", file=sys.stderr, flush=True)
        return
    columns = (SpinnerColumn("line"), MofNCompleteColumn(), TextColumn("{task.description}"), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task("", total=total)
        yield lambda done, doing: bar.update(task, completed=done, description=doing)
