"""The process of some checks: it runs each, and checks its values and what the guard did meanwhile."""

import contextlib
import json
import os
import pkgutil
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from gpuguard import _lifecycle
from gpuguard._borrowing.state import borrowing
from gpuguard._core import journal
from gpuguard._diagnosis.checks import probe_values

from .results import Check, Failure, Result, Skip

_REMEDIES = ("repaired", "fell-back")
_POISONED_BLOCKS, _BLOCK_FLOATS = 64, 1 << 15  # 8 MiB, in blocks of the size that small outputs are cut from


class _Event(NamedTuple):
    code: str
    site: str
    action: str
    detail: str


class _Values(NamedTuple):
    tensors: list[Tensor]  # a result, then its gradients
    tolerance: float


def main(orders_file: str) -> None:
    orders = json.loads(Path(orders_file).read_text())
    for fields in orders["checks"]:
        check, start, before, is_fit = Check(**fields), time.perf_counter(), _events(), True
        try:
            result = _run(check, orders["device"], Path(orders_file).parent)
        except Skip as reason:
            result = Result(check.name, "skipped", str(reason))
        except Failure as reason:
            result = Result(check.name, "failed", str(reason))
        except Exception as error:  # CUDA's errors are sticky, so the next check gets a new process
            result, is_fit = Result(check.name, "failed", _one_line(error)), False
        remedies = sorted({f"{event.action} {event.code}" for event in _events() - before if event.action in _REMEDIES})
        result = replace(result, remedies=remedies, seconds=round(time.perf_counter() - start, 1))
        with open(orders["results"], "a") as file:
            print(json.dumps(asdict(result)), file=file)
        if not is_fit:
            break
    os._exit(0)  # torch's own clearing up can abort after a device assert


def _one_line(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {' '.join(lines[:2])}"[:300]


def _run(check: Check, device: str, scratch: Path) -> Result:
    if "triton" in check.needs and not hasattr(pkgutil.resolve_name("triton"), "backends"):
        raise Skip("the guard only diagnoses Triton 2")
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.reset()
    if device == "cuda" and check.setup != "alone":
        _poison_free_memory()
    before, figures = _events(), dict[str, float]()
    with _forcing(check.forces), _collecting_values() as values:
        for function in check.functions:
            figures |= pkgutil.resolve_name(function)(device) or {}
    remedy = _judge_events(check, list(_events() - before))
    if figures:
        times = ", ".join(f"{name} {ratio:.2f}" for name, ratio in figures.items())
        return Result(check.name, "measured", times + (" (on the CPU)" if device == "cpu" else ""), figures)
    agreement = _compare_with_healthy(check, values, device, scratch) if values else "the error surfaced as it was"
    return Result(check.name, "passed", "; ".join(filter(None, (agreement, remedy))))


def _poison_free_memory() -> None:
    """torch hands out freed memory as it is, and there an unwritten output could find an earlier right result."""
    torch.zeros(1, device="cuda")
    if borrowing.fault:
        raise Skip("torch cannot use this card: see `gpuguard doctor`")
    if _is_capture_open():
        return
    torch.cuda.empty_cache()
    blocks = [torch.full((_BLOCK_FLOATS,), torch.nan, device="cuda") for _ in range(_POISONED_BLOCKS)]
    torch.cuda.synchronize()
    blocks.clear()


def _is_capture_open() -> bool:
    graphs = sys.modules.get(f"{__package__}.graphs")
    return bool(graphs and graphs.why_no_capture())


@contextlib.contextmanager
def _forcing(site: str | None) -> Iterator[None]:
    _lifecycle.configure(force=[site] if site else [])
    try:
        yield
    finally:
        _lifecycle.configure(force=[])


@contextlib.contextmanager
def _collecting_values() -> Iterator[list[_Values]]:
    """The probes compare their values with the CPU's themselves, and exit where they differ."""
    values: list[_Values] = []
    probe_values.observers[:] = [lambda tensors, tolerance: values.append(_Values(tensors, tolerance))]
    try:
        yield values
    except SystemExit as complaint:
        if values and any(tensor.isnan().any() for tensor in values[-1].tensors):
            raise Failure("a kernel left its output unwritten, or wrote NaN") from None
        raise Failure(str(complaint).removeprefix("error: ")) from None


def _events() -> Counter[_Event]:
    counts: Counter[_Event] = Counter()
    for event in journal.report()["events"]:
        detail = event["evidence"].get("error", "") if event["code"] == "guard-error" else event["detail"]
        counts[_Event(event["code"], event["site"], event["action"], detail)] += event["count"]
    return counts


def _judge_events(check: Check, events: list[_Event]) -> str:
    """Right values prove nothing unless they came the way that the check names. Return how they came."""
    if bugs := [event.detail for event in events if event.code == "guard-error"]:
        raise Failure(f"a step of gpuguard's own failed: {bugs[0]}")
    remedies = [event for event in events if event.action in _REMEDIES]
    if check.forces:
        if not any(event.site == check.forces and event.action == "fell-back" for event in remedies):
            raise Failure("the site was forced, but did not fall back")
        return ""
    if check.faults:
        if met := [event for event in remedies if event.code in check.faults]:
            return met[-1].detail
        other = f"this machine's own fault, {remedies[0].code}, comes first" if remedies else ""
        raise Skip(other or "this card and these libraries do not meet the fault")
    unasked = [event for event in remedies if event.code != "forced-fallback"]
    if slow := [event.code for event in unasked if event.action == "fell-back"]:
        raise Skip(f"the fast path does not run here ({slow[0]}); its fallback gave right values")
    return f"after the repair of {unasked[0].code}" if unasked else ""


def _compare_with_healthy(check: Check, values: list[_Values], device: str, scratch: Path) -> str:
    what = "values and gradients" if any(len(each.tensors) > 1 for each in values) else "values"
    saved = scratch / f"{check.workload}.pt"
    if check.group == "healthy":
        torch.save([each.tensors for each in values], saved)
    elif check.workload and saved.exists():
        healthy = torch.load(saved, weights_only=True)
        for (tensors, tolerance), wanted in zip(values, healthy, strict=True):
            for got, want in zip(tensors, wanted, strict=True):
                # Each may be off from the exact value by the tolerance, in opposite directions.
                if not (error := probe_values.relative_error(got, want)) <= 2 * tolerance:
                    raise Failure(f"the values differ from the healthy run's (relative error {error:.2g})")
        return f"{what} match float64 and the healthy {'card' if device == 'cuda' else 'run, on the CPU'}"
    return f"{what} match float64" + (", on the CPU" if device == "cpu" else "")
