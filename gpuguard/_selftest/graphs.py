"""Work that is captured in a CUDA graph on some inputs, and replayed on others."""

import functools

import torch
from torch import Tensor

from gpuguard._diagnosis.checks.probe_values import Function, compare

from .results import Skip
from .torch_workloads import HEADS, LAYER, causal_attention, layer, plain_causal_attention

_WARM_UPS = 3  # Inductor warms up in the first step, records in the second, and replays from the third


@functools.cache
def why_no_capture() -> str | None:
    """Whether torch alone can capture here, with nothing of ours in the graph."""
    try:
        _replayed(torch.neg)(torch.ones(1, device="cuda"))
    except RuntimeError as error:
        return f"this device cannot capture CUDA graphs ({str(error).splitlines()[0]})"
    return None


def _require_capture() -> None:
    if why := why_no_capture():
        raise Skip(why)


def _replayed(function: Function) -> Function:
    def run(*inputs: Tensor) -> Tensor:
        captured = [torch.ones_like(tensor) for tensor in inputs]
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # as torch's manual asks of a warm-up
            for _ in range(_WARM_UPS):
                function(*captured)
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = function(*captured)
        for place, tensor in zip(captured, inputs, strict=True):
            place.copy_(tensor)
        graph.replay()
        return result.cpu()  # while the graph's memory is still there

    return run


def triton_workload(device: str) -> None:
    from .triton_workloads import norm, plain_norm

    _require_capture()
    compare(_replayed(norm), plain_norm, [(8, 200)], device, with_gradients=False)


def sdpa_workload(device: str) -> None:
    _require_capture()
    replayed = _replayed(causal_attention)
    compare(replayed, plain_causal_attention, [HEADS] * 3, device, torch.float16, with_gradients=False)


def compile_workload(device: str) -> None:
    from torch._dynamo.utils import counters

    _require_capture()
    compiled, skips = torch.compile(layer, mode="reduce-overhead"), counters["inductor"]["cudagraph_skips"]
    begin_step = getattr(torch.compiler, "cudagraph_mark_step_begin", lambda: None)

    def after_some_steps(*inputs: Tensor) -> Tensor:
        for _ in range(_WARM_UPS):
            begin_step()
            others = [torch.ones_like(tensor).requires_grad_() for tensor in inputs]
            torch.autograd.grad(compiled(*others).sum(), others)
        begin_step()
        return compiled(*inputs).clone()  # the backward pass may reuse the output's memory

    compare(after_some_steps, layer, LAYER, device)
    if counters["inductor"]["cudagraph_skips"] > skips:
        raise Skip("Inductor chose not to capture the graph")
