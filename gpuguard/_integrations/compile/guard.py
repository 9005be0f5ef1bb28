"""torch.compile: a graph that Inductor cannot build runs eagerly.

The patches sit where nothing of the graph has run yet, so no side effect is repeated and no rank is left waiting.
They never raise a GuardError themselves, since Dynamo would wrap or suppress it: the graph's stand-in does.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from gpuguard._core import policy, tracing
from gpuguard._core.containment import contained
from gpuguard._core.errors import detached
from gpuguard._core.ladder import CannotApply, Detour, Fault, forced_fault
from gpuguard._core.parameters import Parameter
from gpuguard._core.patches import Patches
from gpuguard._core.policy import Scope
from gpuguard._core.record import Diagnosis
from gpuguard._core.state import BoundedCache
from gpuguard._diagnosis.runtime import find_cause, is_lasting
from gpuguard._recovery import recover

EAGERLY = "the graph runs on eager kernels, with the same results but slower"
UNCOMPILED = "the model is not compiled, and runs with the same results but slower"
WITHOUT_CUDA_GRAPHS = "the compiled kernels run without CUDA graphs"


@dataclass(frozen=True)
class _Region:
    """What is known about the graph being compiled, for its backward pass, which is compiled later."""

    name: str
    scope: Scope | None  # one that Dynamo traced through, and that will therefore not be active when the graph runs


_region: ContextVar[_Region | None] = ContextVar("gpuguard_region", default=None)
_lasting: BoundedCache[frozenset[str], Diagnosis] = BoundedCache()  # by a graph's devices


def patch_forward(torch: ModuleType, patches: Patches) -> None:
    patches.wrap(torch, "compile", _guard_entry)
    patches.wrap(torch._TorchCompileInductorWrapper, "__call__", _guard_forward)


def patch_backward(compile_fx: ModuleType, patches: Patches) -> None:
    def guard(compile_graph: Callable[..., Any]) -> Callable[..., Any]:
        inner = Parameter(compile_graph, "inner_compile", 2)

        @functools.wraps(compile_graph)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            # compile_fx recurses with `inner_compile` set. Add ours only when the caller gave none.
            if (region := _region.get()) and inner.value(args, kwargs) is None:
                with contained("compile", "guarding the backward pass"):
                    kwargs["inner_compile"] = _guard_backward(compile_fx.compile_fx_inner, region)
            return compile_graph(*args, **kwargs)

        return guarded

    patches.wrap(compile_fx, "compile_fx", guard)


def _guard_entry(compile: Callable[..., Any]) -> Callable[..., Any]:
    """An unsupported platform or a mismatched Triton fails in `torch.compile()` itself."""

    @functools.wraps(compile)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return compile(*args, **kwargs)
        except Exception as error:
            options = dict(kwargs)
            model = args[0] if args else options.pop("model", None)
            uncompiled = Detour(
                "fallback", UNCOMPILED, lambda: _uncompiled(model, functools.partial(guarded, **options))
            )
            with policy.entered(tracing.scope_of(model)):
                return recover(error, "compile", "torch.compile()", uncompiled, diagnose=_diagnose)

    return guarded


def _uncompiled(model: Any, decorator: Callable[..., Any]) -> Any:
    if model is None:
        return decorator
    policy.settings.uncompiled_runs += 1
    # This still gives torch's own wrapper, and so the `_orig_mod.` keys that a checkpoint may have.
    dynamo = sys.modules.get("torch._dynamo")
    return dynamo.disable(model) if dynamo and isinstance(model, sys.modules["torch"].nn.Module) else model


def _guard_forward(compile_graph: Callable[..., Any]) -> Callable[..., Any]:
    module, inputs = Parameter(compile_graph, "model_", 1), Parameter(compile_graph, "inputs_", 2)

    @functools.wraps(compile_graph)
    def __call__(backend: Any, /, *args: Any, **kwargs: Any) -> Any:
        graph = None
        with contained("compile", "copying a graph"):
            region = _Region(f"torch.compile of {tracing.traced_function()}", tracing.traced_scope())
            with policy.entered(region.scope):
                if policy.is_guarded("compile"):
                    call = (backend, *args), kwargs
                    graph = _ForwardGraph(module.value(*call), inputs.value(*call), region)
        if graph is None:
            return compile_graph(backend, *args, **kwargs)
        token = _region.set(graph.region)
        try:
            with policy.entered(graph.region.scope):
                return graph.build(backend, lambda backend: compile_graph(backend, *args, **kwargs))
        finally:
            _region.reset(token)

    return __call__


class _ForwardGraph:
    def __init__(self, module: Any, inputs: Sequence[Any], region: _Region) -> None:
        from . import eager_graph

        self.region = region
        self._snapshot = eager_graph.Snapshot(module)
        self._inputs = list(inputs)
        self._devices = frozenset(str(value.device) for value in _tensors(module))

    def build(self, backend: Any, compile_with: Callable[[Any], Any]) -> Any:
        """The compiled graph, or what stands in for it."""
        if (known := self._known_fault()) and (eager := self._eager(known)):
            return eager
        backend, conflict = self._fitted_to_the_allocator(backend)
        try:
            compiled = compile_with(backend)
        except Exception as error:
            diagnosis = _diagnose(error)
            if not (diagnosis and (eager := self._eager(Fault(diagnosis, "compile", self.region.name), error))):
                raise
            if is_lasting(diagnosis):
                _lasting.remember(self._devices, diagnosis)
            return eager
        return _stand_in(compiled, conflict, self.region, how=WITHOUT_CUDA_GRAPHS) if conflict else compiled

    def _known_fault(self) -> Fault | None:
        if "compile" in policy.settings.forced:  # not a scope's, since Dynamo keeps the graph beyond the scope
            return forced_fault("compile", self.region.name)
        lasting = _lasting.get(self._devices) if policy.allows("fallback") else None
        return Fault(lasting, "compile", self.region.name) if lasting else None

    def _fitted_to_the_allocator(self, backend: Any) -> tuple[Any, Fault | None]:
        with contained("compile", "asking about CUDA graphs"):
            from . import cuda_graphs

            if diagnosis := cuda_graphs.why_unusable(backend, self._devices):
                return cuda_graphs.turned_off(backend), Fault(diagnosis, "compile", self.region.name)
        return backend, None

    def _eager(self, fault: Fault, error: Exception | None = None) -> Callable[..., Any] | None:
        with contained("compile", "making a graph eager"):
            from . import eager_graph

            try:
                graph = eager_graph.eager_forward(self._snapshot, self._inputs)
            except CannotApply as reason:
                return _refused(fault, f"this graph cannot run eagerly: {reason}", self.region, error)
            return _stand_in(graph, fault, self.region, error)
        return None


def _guard_backward(compile_graph: Callable[..., Any], region: _Region) -> Callable[..., Any]:
    @functools.wraps(compile_graph)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        snapshot = None
        if kwargs.get("is_backward"):
            with contained("compile", "copying a backward graph"):
                from . import eager_graph

                module, inputs = args[:2]
                snapshot = eager_graph.Snapshot(module)
        if snapshot is None:
            return compile_graph(*args, **kwargs)
        with policy.entered(region.scope):
            try:
                return compile_graph(*args, **kwargs)
            except Exception as error:
                diagnosis = _diagnose(error) if policy.is_guarded("compile") else None
                if diagnosis is None:
                    raise
                fault = Fault(diagnosis, "compile", f"the backward pass of {region.name}")
                with contained("compile", "making a backward graph eager"):
                    try:
                        eager = eager_graph.eager_backward(snapshot, inputs, kwargs.get("boxed_forward_device_index"))
                    except CannotApply as reason:
                        fault.give_up(error, f"this backward pass cannot run eagerly: {reason}")
                    else:
                        return _boxed(_stand_in(eager, fault, region, error))
                raise

    return guarded


def _tensors(module: Any) -> list[Any]:
    values = (node.meta.get("example_value") for node in module.graph.nodes)
    return [value for value in values if isinstance(value, sys.modules["torch"].Tensor)]


def _diagnose(error: Exception) -> Diagnosis | None:
    """Dynamo's own control flow, such as RestartAnalysis, is never recognised, and so passes through."""
    diagnosis = find_cause(error, "compile")
    if diagnosis and diagnosis.code == "triton-missing":
        with contained("compile", "asking why Triton is missing"):
            from .triton_imports import why_triton_is_missing

            return why_triton_is_missing(diagnosis)
    return diagnosis


def _stand_in(
    graph: Callable[..., Any], fault: Fault, region: _Region, error: Exception | None = None, how: str = EAGERLY
) -> Callable[..., Any]:
    """The mode is read on every call: Dynamo reuses a graph in whichever scope calls it next."""
    cause = error and detached(error)
    detect_fake_mode = sys.modules["torch._guards"].detect_fake_mode

    def run(*args: Any) -> Any:
        with policy.entered(region.scope):
            # DDP's optimiser runs each piece on fake tensors while Dynamo is still compiling.
            if policy.allows("fallback") or not detect_fake_mode(args):
                fault.record_fallback(how, cause)
            return graph(*args)

    return run


def _refused(fault: Fault, why: str, region: _Region, error: Exception | None) -> Callable[..., Any] | None:
    """None lets Inductor's error stand, or where it has not been tried, has it compile the graph."""
    if error is None:
        if fault.is_forced:
            fault.warn(f"compiled all the same: {why}")
        return None
    if policy.allows("fallback"):
        fault.give_up(error, why)
        return None
    cause = detached(error)

    def refuse(*args: Any) -> Any:
        with policy.entered(region.scope):
            raise fault.refusal(why, cause)

    return refuse


def _boxed(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(box: list[Any]) -> Any:
        args = tuple(box)
        box.clear()
        return function(*args)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
