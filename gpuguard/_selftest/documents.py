"""The selftest's results, for a person, a program or an issue."""

import json
import platform
from dataclasses import asdict
from typing import get_args

from gpuguard import __version__
from gpuguard._core.journal import SCHEMA
from gpuguard._core.render import printable
from gpuguard._doctor import terminal
from gpuguard._doctor.documents import markdown_table
from gpuguard._machine.packages import installed_version
from gpuguard._machine.triton_package import TRITONS

from .results import SelftestReport, Status

HARDWARE_COLUMNS = ("Card", "Driver", "System", "torch", "Triton", "gpuguard", "Checks")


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
    triton = next(filter(None, map(installed_version, TRITONS)), "none")
    return [gpu, driver, system, installed_version("torch") or "none", triton, __version__, summary(report)]


def show(report: SelftestReport) -> None:
    terminal.show(
        [terminal.results_table("Checks", ((each.name, each.status, each.detail) for each in report.results))]
    )
    print(printable(f"{report.gpu or 'No usable NVIDIA card'}: {summary(report)}."))
    if report.gpu:
        print("`gpuguard selftest --markdown` prints this for an issue, with a row for the table of verified hardware.")
