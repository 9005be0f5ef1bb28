"""Work on a side stream, and an error that arrives after its launch has returned."""

import time

import torch
from torch import Tensor

from gpuguard._core import journal
from gpuguard._core.errors import GuardError
from gpuguard._diagnosis.checks.probe_values import Function, compare

from .results import Failure, Skip
from .torch_workloads import HEADS, LAYER, causal_attention, layer, plain_causal_attention

_DELAY_CYCLES = 500_000_000  # a quarter of a second at 2 GHz: far longer than the host takes to queue what follows
_ARRIVAL_SECONDS = 1.5


def _on_busy_side_stream(function: Function) -> Function:
    """The inputs are NaN until the stream reaches them, so a step that runs on any other stream reads NaN."""

    def run(*inputs: Tensor) -> Tensor:
        function(*(torch.ones_like(tensor).requires_grad_() for tensor in inputs))  # compiling would outlast the delay
        late = [torch.full_like(tensor, torch.nan) for tensor in inputs]
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(_DELAY_CYCLES)
            result = function(*map(Tensor.copy_, late, inputs))
        stream.synchronize()
        return result

    return run


def triton_workload(device: str) -> None:
    from .triton_workloads import norm, plain_norm

    compare(_on_busy_side_stream(norm), plain_norm, [(8, 200)], device)


def sdpa_workload(device: str) -> None:
    compare(_on_busy_side_stream(causal_attention), plain_causal_attention, [HEADS] * 3, device, torch.float16)


def compile_workload(device: str) -> None:
    compare(_on_busy_side_stream(torch.compile(layer)), layer, LAYER, device)


def device_assert(device: str) -> None:
    """The error first shows while Triton loads a kernel, inside the guard, which must not take it for the toolchain's.

    An assert spoils only this process's context. A bad address would also put a fault in the machine's log.
    """
    from .kernels import fill

    target = torch.zeros(64, device=device)
    true, false = torch.ones((), dtype=torch.bool, device=device), torch.zeros((), dtype=torch.bool, device=device)
    fill[(1,)](target, 32)
    torch._assert_async(true)  # loading its kernel later might wait for the stream
    torch.cuda.synchronize()
    remedies = _count_remedies()
    torch.cuda._sleep(_DELAY_CYCLES)
    try:
        torch._assert_async(false)
    except RuntimeError:
        raise Skip("this device reports errors at once") from None
    time.sleep(_ARRIVAL_SECONDS)
    try:
        fill[(1,)](target, 64)  # another constant, so a kernel that has not been loaded
        torch.cuda.synchronize()
    except GuardError as error:
        raise Failure(f"a device assert was diagnosed as {error.diagnosis.code}") from None
    except RuntimeError as error:
        if "CUDA" not in str(error):
            raise
    else:
        raise Failure("a device assert did not surface")
    if _count_remedies() != remedies:
        raise Failure("the guard tried to get round a device assert")


def _count_remedies() -> int:
    """Kinds, not counts: on a machine with a fault of its own, the same repair serves each new kernel."""
    return sum(event["action"] != "warned" for event in journal.report()["events"])
