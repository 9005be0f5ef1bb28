"""The selftest's results, for a person, a program or an issue."""

import json
import platform
from dataclasses import asdict
from importlib import metadata
from typing import get_args

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpuguard import __version__
from gpuguard._core.journal import SCHEMA
from gpuguard._core.render import printable
from gpuguard._doctor.documents import markdown_table

from .results import SelftestReport, Status

HARDWARE_COLUMNS = ("Card", "Driver", "System", "torch", "Triton", "gpuguard", "Checks")

_STYLES = {"passed": "green", "measured": "cyan", "failed": "bold red", "skipped": "dim"}


def summary(report: SelftestReport) -> str:
    return ", ".join(f"{report.count(status)} {status}" for status in get_args(Status))


def as_json_text(report: SelftestReport) -> str:
    checks = list(map(asdict, report.results))
    document = {"schema": SCHEMA, "gpuguard": __version__, "gpu": report.gpu, "facts": report.facts, "checks": checks}
    return json.dumps(document, indent=2)


def as_markdown(report: SelftestReport) -> str:
    parts = [f"### gpuguard selftest {__version__}"]
    if report.gpu:
        parts.append(markdown_table(HARDWARE_COLUMNS, [_hardware_row(report, report.gpu)]))
    else:
        parts.append(f"No usable NVIDIA card: {summary(report)}.")
    parts.append(markdown_table(("Machine", ""), report.facts.items()))
    parts.append(markdown_table(("Check", "Result", ""), ((r.name, r.status, r.detail) for r in report.results)))
    return "\n\n".join(parts)


def _hardware_row(report: SelftestReport, gpu: str) -> list[str]:
    driver = report.facts.get("driver", "").partition(",")[0]
    system = f"{platform.system()} {platform.machine()}"
    triton = _version("triton", "triton-windows", "pytorch-triton")
    return [gpu, driver, system, _version("torch"), triton, __version__, summary(report)]


def _version(*names: str) -> str:
    return next((found.version for name in names for found in metadata.distributions(name=name)), "none")


def show(report: SelftestReport) -> None:
    rows = [(result.name, result.status, printable(result.detail)) for result in report.results]
    console = Console()
    if console.is_terminal:
        table = Table.grid(padding=(0, 2))
        for is_last in (False, False, True):
            table.add_column(no_wrap=not is_last, overflow="fold")
        for name, status, detail in rows:
            table.add_row(Text(name), Text(status, _STYLES[status]), Text(detail))
        console.print(table)
    else:  # a file or a pipe gets whole lines
        width = max(len(name) for name, _, _ in rows)
        print(*(f"{name:{width}}  {status:8}  {detail}" for name, status, detail in rows), sep="\n")
    print(printable(f"\n{report.gpu or 'No usable NVIDIA card'}: {summary(report)}."))
    if report.gpu:
        print("`gpuguard selftest --markdown` prints this for an issue, with a row for the table of verified hardware.")
