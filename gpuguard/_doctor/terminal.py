"""Findings for a person: coloured and wrapped at a terminal, and as whole plain lines elsewhere."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from gpuguard._core.record import Diagnosis
from gpuguard._core.render import fix_text, printable

from .report import DoctorReport

if TYPE_CHECKING:
    from rich.console import Console

_STYLES = {
    "works": "green",
    "repaired": "cyan",
    "falls back": "yellow",
    "unknown": "bold yellow",
    "fails": "bold red",
    "absent": "dim",
    "passed": "green",
    "measured": "cyan",
    "failed": "bold red",
    "skipped": "dim",
    "error": "bold red",
    "warning": "yellow",
    "info": "cyan",
}

_Span = tuple[str, str]  # a text and its style; never markup, since a path may hold brackets


class _Table(NamedTuple):
    title: str
    rows: list[tuple[_Span, ...]]


class _Line(NamedTuple):
    spans: tuple[_Span, ...] = ()
    may_wrap: bool = True  # a line break of ours would break a pasted command


def results_table(title: str, rows: Iterable[tuple[str, str, str]]) -> _Table:
    return _Table(
        title, [(_span(name), _span(result, _STYLES[result]), _span(detail)) for name, result, detail in rows]
    )


def show(blocks: Iterable[_Table | _Line]) -> None:
    if sys.stdout.isatty() or os.environ.get("FORCE_COLOR"):
        from rich.console import Console

        draw(blocks, Console())
    else:  # rich alone would take a fifth of the doctor's time
        print(*(line.rstrip() for block in blocks for line in _plain_lines(block)), sep="\n")


def draw(blocks: Iterable[_Table | _Line], console: Console) -> None:
    from rich.padding import Padding
    from rich.table import Table
    from rich.text import Text

    for block in blocks:
        if isinstance(block, _Line):
            console.print(Text.assemble(*block.spans), soft_wrap=not block.may_wrap)
            continue
        table = Table.grid(padding=(0, 2))
        for is_last in [False] * (len(block.rows[0]) - 1) + [True]:
            table.add_column(no_wrap=not is_last, overflow="fold")
        for row in block.rows:
            table.add_row(*(Text(*span) for span in row))
        console.print(Text(block.title, "bold"), Padding(table, (0, 0, 1, 2), expand=False))


def _plain_lines(block: _Table | _Line) -> list[str]:
    if isinstance(block, _Line):
        return ["".join(text for text, _ in block.spans)]
    widths = [max(len(text) for text, _ in column) for column in zip(*block.rows, strict=True)]
    rows = ("".join(f"  {text:{width}}" for (text, _), width in zip(row, widths, strict=True)) for row in block.rows)
    return [block.title, *rows, ""]


def _span(text: str, style: str = "") -> _Span:
    return printable(text), style


def blocks_of(result: DoctorReport) -> Iterator[_Table | _Line]:
    yield _Table("Machine", [(_span(name), _span(value)) for name, value in result.facts.items()])
    yield _Table("With gpuguard", list(_prediction_rows(result)))
    if probes := result.probes:
        yield results_table("Probes", ((p.name, p.outcome, p.detail) for p in probes))
    fixes: dict[str, str] = {}
    for diagnosis in result.diagnoses:
        yield from _diagnosis_lines(diagnosis, fixes.get(diagnosis.fix))
        fixes.setdefault(diagnosis.fix, diagnosis.code)
    if result.will_fail:
        yield _Line((_span("Without gpuguard, something will fail.", "bold"),))
    elif result.is_incomplete:
        yield _Line((_span("A check crashed, so the picture is incomplete.", "bold"),))
    else:
        yield _Line((_span("No failure is predicted.", "bold green"),))


def _prediction_rows(result: DoctorReport) -> Iterator[tuple[_Span, ...]]:
    explained: dict[str, str] = {}
    for feature, prediction in result.predictions.items():
        first = explained.setdefault(prediction.why, feature) if prediction.code else feature
        why = _span(prediction.why) if first == feature else _span(f"as for {first}", "dim")
        yield _span(feature), _span(prediction.outcome, _STYLES[prediction.outcome]), why


def _diagnosis_lines(diagnosis: Diagnosis, fixed_with: str | None) -> Iterator[_Line]:
    severity = _span(f"{diagnosis.severity} ", _STYLES[diagnosis.severity])
    yield _Line((severity, _span(diagnosis.code, "bold"), _span(f": {diagnosis.summary}")))
    if found := ", ".join(f"{name} {value}" for name, value in diagnosis.evidence.items()):
        yield _Line((_span(f"  found: {found}", "dim"),), may_wrap=False)
    steps = [f"as for {fixed_with}"] if fixed_with else fix_text(diagnosis).splitlines()
    for number, step in enumerate(steps):
        yield _Line((_span(f"  {'' if number else 'fix:':7}{step}"),), may_wrap=False)
    yield _Line()
