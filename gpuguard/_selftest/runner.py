"""Running the checks in child processes, so that an abort or a hang costs one check and not the others."""

import itertools
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._diagnosis.checks.torch_cuda import check_torch
from gpuguard._doctor.predictions import ROWS, find_faults, read_machine_and_packages
from gpuguard._doctor.report import conclude
from gpuguard._machine.children import call_in_child, scratch_folder
from gpuguard._machine.programs import Finished

from . import breakage
from .results import Check, Result, SelftestReport

DEFAULT_SECONDS = 285  # with the start and the clearing up, under five minutes

_LONGEST_SHARE = 0.6  # of the time, for one child: if it hangs, the others still get their turn
Progress = Callable[[int, str], None]  # the number of checks done, and the groups that now run


def run_checks(
    checks: Sequence[Check], seconds: float = DEFAULT_SECONDS, progress: Progress = lambda done, doing: None
) -> SelftestReport:
    deadline = time.monotonic() + seconds
    machine = read_machine_and_packages()
    findings = find_faults(machine)
    absent = {row.integration.site for row in ROWS.values() if row.doctor.is_absent(machine, findings)}
    gpu = str(machine.gpus[0]) if machine.has_usable_gpu else None
    reasons = {check.name: _why_not(check, machine, absent) for check in checks}
    results = {name: Result(name, "skipped", why) for name, why in reasons.items() if why}
    with scratch_folder() as scratch:
        children = _Children(Path(scratch), machine, deadline, seconds * _LONGEST_SHARE)
        for _, together in itertools.groupby([c for c in checks if c.name not in results], lambda check: check.setup):
            waiting = list(together)
            while waiting := [check for check in waiting if check.name not in results]:
                progress(len(results), ", ".join(dict.fromkeys(check.group for check in waiting)))
                results |= {result.name: result for result in children.run(waiting)}
    return SelftestReport(conclude(machine, findings).facts, gpu, [results[check.name] for check in checks])


def _why_not(check: Check, machine: MachineInfo, absent: set[str]) -> str | None:
    if machine.torch is None:
        return "torch is not installed"
    if missing := [site for site in check.needs if site in absent]:
        return f"{missing[0]} is not installed"
    if check.needs_gpu and not _runs_on_card(check, machine):
        return "torch cannot use this card: see `gpuguard doctor`" if machine.gpus else "needs an NVIDIA card"
    return None


def _runs_on_card(check: Check, machine: MachineInfo) -> bool:
    """Borrowed kernels are for a card that torch has no code for, so they are checked there too."""
    if machine.has_usable_gpu or check.group != "borrowed" or not machine.torch:
        return machine.has_usable_gpu
    errors = {each.code for each in check_torch(machine) if each.severity == "error"}
    return errors == {"torch-lacks-gpu-arch"}


@dataclass
class _Children:
    scratch: Path
    machine: MachineInfo
    deadline: float
    longest: float

    def run(self, checks: list[Check]) -> list[Result]:
        """Run one child. It settles the first of the checks, and as many more as it lives for."""
        left = self.deadline - time.monotonic()
        if left <= 0:
            return [_out_of_time(check) for check in checks]
        cuda = self.machine.torch.cuda if self.machine.torch else None
        try:
            child = breakage.prepare(checks[0].setup, self.scratch, str(cuda))
        except OSError as error:
            return [Result(check.name, "skipped", f"the fault could not be set up: {error}") for check in checks]
        orders, lines = self.scratch / "orders.json", self.scratch / "results.jsonl"
        device = "cuda" if _runs_on_card(checks[0], self.machine) else "cpu"
        orders.write_text(json.dumps({"device": device, "results": str(lines), "checks": list(map(asdict, checks))}))
        lines.write_text("")
        seconds, main = min(left, self.longest), f"{__package__}.child:main"
        finished = call_in_child(main, str(orders), timeout=seconds, mode="", variables=child.env, path=child.path)
        *whole_lines, _ = lines.read_text().split("\n")
        results = [Result(**json.loads(line)) for line in whole_lines]
        if len(results) == len(checks) or (results and finished.status == 0):
            return results
        victim = checks[len(results)]
        if not finished.timed_out:
            return [*results, Result(victim.name, "failed", f"its process died: {_last_words(finished)}")]
        if left <= self.longest:
            return [*results, _out_of_time(victim)]
        # After other checks it may only have been slow, and gets a process of its own.
        return results or [Result(victim.name, "failed", finished.output)]


def _out_of_time(check: Check) -> Result:
    return Result(check.name, "skipped", f"out of time: run `gpuguard selftest {check.group}`, or raise --timeout")


def _last_words(finished: Finished) -> str:
    lines = [line for line in finished.output.splitlines() if line.strip() and not line[0].isspace()]
    said = [line for line in lines if not line.startswith("[gpuguard]")]
    return ", ".join([*(line[:300] for line in said[-1:]), f"exit status {finished.status}"])
