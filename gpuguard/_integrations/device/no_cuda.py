"""Where CUDA does not start, torch answers for itself. A job is told why when it asks, and when it insists."""

import atexit
import re
import sys
import traceback
from dataclasses import replace

import torch

from gpuguard._core import journal, ladder, policy
from gpuguard._core.containment import contained
from gpuguard._core.fixes import package_changes
from gpuguard._core.ladder import Fault
from gpuguard._core.record import Diagnosis
from gpuguard._core.render import render
from gpuguard._core.state import on_reset
from gpuguard._machine.gpus import are_all_hidden, read_nvml, visible_gpus
from gpuguard._machine.torch_build import imported_build

_WHERE = "torch.cuda"
_WHY = "CUDA does not start, so there is no card to run on"
_UNSAID = "_gpuguard_unsaid_fault"
_GO_BETWEENS = re.compile(r"gpuguard\..*|torch\.(cuda|accelerator)(\.memory|\.random)?")

_mentioned: list[Diagnosis] = []
on_reset(_mentioned.clear)


def mention() -> None:
    """One line: a CPU build may be deliberate. Optimizers and Dynamo ask in jobs that never meant to use the card."""
    if _mentioned:
        return
    with contained("device", "diagnosing the absence of CUDA"):
        asker = next((module for module in _callers() if not _GO_BETWEENS.fullmatch(module)), "")
        if asker.partition(".")[0] == "torch" or _are_gpus_hidden():
            return
        _mentioned.append(diagnosis := _diagnose_failed_start())
        journal.keep_for_summary(diagnosis, "warned", _WHERE, "", is_shown=False)
        way_on = "`gpuguard fix`" if package_changes(diagnosis.fix) else "`gpuguard doctor`"
        summary = f"{diagnosis.summary} This job sees no GPU. If that is not meant, run {way_on}."
        Fault(replace(diagnosis, severity="info", summary=summary, evidence={}, fix=""), "device", "").warn()


def explain(error: Exception) -> None:
    """Attach the diagnosis to torch's own failure to reach a card."""
    # Inductor tries CUDA for its cache key, in CPU jobs too, and catches the failure.
    if ladder.is_diagnosed(error) or "torch._inductor.codecache" in _callers():
        return
    with contained("device", "diagnosing a failure to start CUDA"):
        from gpuguard._diagnosis.runtime import find_cause

        if (found := find_cause(error, "device")) is None:
            return
        # The error tells what the facts cannot, such as a driver that broke since; the facts give the exact fix.
        predicted = _diagnose_failed_start()
        fault = Fault(predicted if predicted.code == found.code else found, "device", _WHERE, type(error))
        if policy.allows("fallback") and (_are_gpus_hidden() or not read_nvml().driver):
            _note_quietly(fault, error)
        else:
            fault.give_up(error, _WHY)
            ladder.move_note_into_message(error)


def _callers() -> list[str]:
    return [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe())]


def _are_gpus_hidden() -> bool:
    return are_all_hidden() or (bool(read_nvml().gpus) and not visible_gpus())


def _note_quietly(fault: Fault, error: Exception) -> None:
    """With no card in sight, many programs try CUDA only to look for one. Say only an error that ends the job."""
    ladder.add_note(error, render(fault.diagnosis))
    vars(error)[_UNSAID] = fault
    atexit.unregister(_say_if_fatal)
    atexit.register(_say_if_fatal)


def _say_if_fatal() -> None:
    error = getattr(sys, "last_value", None)
    if error and (fault := getattr(error, _UNSAID, None)):
        fault.give_up(error, _WHY)


def _diagnose_failed_start() -> Diagnosis:
    """Why torch sees no card at all."""
    from gpuguard._diagnosis.catalogue import describe
    from gpuguard._diagnosis.checks.machine_info import MachineInfo
    from gpuguard._diagnosis.checks.torch_cuda import check_torch

    build, nvml = imported_build(torch), read_nvml()
    for diagnosis in check_torch(MachineInfo(torch=build)):
        if diagnosis.code == "device-not-visible":
            return replace(diagnosis, severity="error")
        if diagnosis.code != "torch-lacks-gpu-arch":  # that would not keep CUDA from starting
            return diagnosis
    if build.cuda:
        return describe("driver-unavailable", torch=build.version, NVML=nvml.problem)
    return describe(
        "cpu-only-torch",
        summary=f"torch {build.version} is built without CUDA, and no NVIDIA card is found.",
        fix='Use "cpu" in the place of "cuda", or "mps" on a Mac. If there is a card, make nvidia-smi work, and run '
        "`gpuguard doctor`.",
    )
