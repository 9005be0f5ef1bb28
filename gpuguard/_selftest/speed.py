"""Times, each as a ratio within this process. A fast kernel's values are checked first: idle ones are quick."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpuguard import _lifecycle
from gpuguard._diagnosis.checks.probe_values import compare
from gpuguard._executor import eager

from .results import Skip
from .torch_workloads import HEADS, LAYER, causal_attention, layer, plain_causal_attention

Timed = Callable[[], object]
Figures = dict[str, float]

_ROUNDS = 9
_ROUND_SECONDS = 0.02
_MAX_REPEATS = 1000
_SMALLEST = 256
_LONG_ENOUGH_SECONDS = 1e-3
_MATH_BACKEND = 0  # at::SDPBackend::math


class _Case(NamedTuple):
    name: str
    launch: Callable[..., Tensor]
    kernel: Any
    plain: Callable[..., Tensor]
    shapes: Callable[[int], list[tuple[int, ...]]]
    dtype: torch.dtype
    largest: int


def _seconds(call: Timed, device: str, repeats: int = 1) -> float:
    """For one call, with all that it has queued on the card."""
    finish: Timed = torch.cuda.synchronize if device == "cuda" else lambda: None
    finish()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    finish()
    return (time.perf_counter() - start) / repeats


def _round(call: Timed, device: str) -> Callable[[], float]:
    for _ in range(2):  # to compile, and to keep a plan
        call()
    repeats = min(int(_ROUND_SECONDS / _seconds(call, device)) + 1, _MAX_REPEATS)
    return functools.partial(_seconds, call, device, repeats)


def _ratio(measure: Callable[[], float], baseline: Callable[[], float]) -> float:
    """The median over alternating rounds, so that a busy machine slows both sides alike."""
    return round(statistics.median(measure() / baseline() for _ in range(_ROUNDS)), 3)


def _guard_on_against_off(call: Timed, device: str) -> float:
    measure = _round(call, device)

    def in_mode(mode: str) -> float:
        _lifecycle.configure(mode=mode)
        call()
        return measure()

    try:
        return _ratio(functools.partial(in_mode, "fallback"), functools.partial(in_mode, "off"))
    finally:
        _lifecycle.configure(mode="fallback")


def _require_fast_path(call: Timed) -> None:
    """With the guard off, a call that only a fallback can serve would raise."""
    _lifecycle.configure(mode="repair")
    try:
        call()
    except Exception as error:
        if diagnosis := getattr(error, "diagnosis", None):
            raise Skip(f"the fast path does not run here ({diagnosis.code})") from None
        raise
    finally:
        _lifecycle.configure(mode="fallback")


def triton_overhead(device: str) -> Figures:
    """The kernel is tiny, so the time is the host's: the worst case for the guard."""
    from .triton_workloads import softmax

    rows = torch.ones(8, 64, device=device)
    launch = functools.partial(softmax, rows, into=torch.empty_like(rows))
    _require_fast_path(launch)
    compare(softmax, _plain_softmax, [(8, 64)], device, with_gradients=False)
    return {"launch / guard off": _guard_on_against_off(launch, device)}


def torch_overhead(device: str) -> Figures:
    """The tensors need gradients, as in the check on a side stream, so that both share one compiled graph."""
    dtype = torch.float16 if device == "cuda" else torch.float32
    compiled = torch.compile(layer)
    calls = {
        "compiled call": functools.partial(compiled, *(torch.ones(s, device=device).requires_grad_() for s in LAYER)),
        "attention": functools.partial(causal_attention, *[torch.ones(HEADS, device=device, dtype=dtype)] * 3),
    }
    for call in calls.values():
        _require_fast_path(call)
    compare(compiled, layer, LAYER, device)
    return {f"{name} / guard off": _guard_on_against_off(call, device) for name, call in calls.items()}


def _plain_softmax(rows: Tensor) -> Tensor:
    return rows.softmax(1)


def executor_against_triton(device: str) -> Figures:
    return _executor_against("compiled", device)


def executor_against_torch(device: str) -> Figures:
    return _executor_against("torch", device)


def _large_enough(
    function: Callable[..., object], make_inputs: Callable[[int], list[Tensor]], largest: int, device: str
) -> tuple[int, list[Tensor]]:
    """The first size at which the card's own time outweighs the launch's, so that fast and slow cards both finish."""
    size = _SMALLEST
    while True:
        inputs = make_inputs(size)
        call = functools.partial(function, *inputs)
        call()
        if size >= largest or min(_seconds(call, device) for _ in range(3)) >= _LONG_ENOUGH_SECONDS:
            return size, inputs
        size *= 2


def _executor_against(rival: str, device: str) -> Figures:
    from . import kernels
    from .triton_workloads import product, softmax

    cases = (
        _Case("softmax", softmax, kernels.softmax_rows, _plain_softmax, lambda n: [(n, 1024)], torch.float32, 16384),
        _Case("matmul", product, kernels.tiled_product, torch.matmul, lambda n: [(n, n)] * 2, torch.float16, 2048),
    )
    return dict(_time_executor(case, rival, device) for case in cases)


def _time_executor(case: _Case, rival: str, device: str) -> tuple[str, float]:
    def make_inputs(size: int) -> list[Tensor]:
        return [torch.randn(shape).to(device, case.dtype) for shape in case.shapes(size)]

    def in_torch(*inputs: Tensor) -> object:
        return case.plain(*(inputs if device == "cuda" else map(Tensor.float, inputs)))  # few CPUs multiply halves

    if rival == "compiled":
        _require_fast_path(functools.partial(case.launch, *make_inputs(_SMALLEST)))
    checked = functools.partial(case.launch, kernel=case.kernel if rival == "compiled" else eager(case.kernel))
    compare(checked, case.plain, case.shapes(_SMALLEST), device, case.dtype, with_gradients=False)
    size, inputs = _large_enough(in_torch, make_inputs, case.largest, device)
    launch = functools.partial(case.launch, *inputs, into=torch.empty_like(inputs[0]))
    baseline = launch if rival == "compiled" else functools.partial(in_torch, *inputs)
    executed = functools.partial(launch, kernel=eager(case.kernel))
    return f"{case.name} {size} / {rival}", _ratio(_round(executed, device), _round(baseline, device))


def attention_fallback(device: str) -> Figures:
    """Forward and backward. The fused kernel goes first, since forcing leaves a kernel of ours in the dispatcher."""

    def make_inputs(tokens: int) -> list[Tensor]:
        return [torch.randn(1, 8, tokens, 64).to(device, torch.float16).requires_grad_() for _ in range(3)]

    def step(*inputs: Tensor) -> object:
        return torch.autograd.grad(causal_attention(*inputs), inputs, inputs[0].detach())

    def quickest(inputs: list[Tensor]) -> float:
        compare(causal_attention, plain_causal_attention, [HEADS] * 3, device, torch.float16)
        measure = _round(functools.partial(step, *inputs), device)
        return min(measure() for _ in range(_ROUNDS))

    query, key, value = make_inputs(_SMALLEST)
    _require_fast_path(functools.partial(step, query, key, value))
    if torch._fused_sdp_choice(query, key, value, is_causal=True) == _MATH_BACKEND:
        raise Skip("torch has no fused attention for this card")
    tokens, inputs = _large_enough(step, make_inputs, 4096, device)
    fused = quickest(inputs)
    _lifecycle.configure(force="sdpa")
    return {f"{tokens} tokens / fused": round(quickest(inputs) / fused, 3)}
