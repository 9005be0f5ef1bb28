"""vLLM calls Inductor itself, through adaptors. Where Inductor cannot build, its eager adaptor takes the graph."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NoReturn

import torch

from gpuguard._core import policy
from gpuguard._core.containment import contained
from gpuguard._core.errors import detached
from gpuguard._core.ladder import Fault, forced_fault
from gpuguard._core.patches import Patches
from gpuguard._core.state import BoundedCache
from gpuguard._diagnosis.runtime import is_lasting
from gpuguard._integrations.compile import eager_graph
from gpuguard._recovery import find_fault

_WHERE = "vLLM's compile step"
_HOW = "vLLM's own eager step takes the graph, which runs uncompiled and slower"

_lasting: BoundedCache[frozenset[str], Fault] = BoundedCache()  # by devices: a model comes in dozens of pieces


@dataclass
class _EagerPiece:
    """It reads the mode when it is called, since Dynamo would wrap a GuardError that is raised while it compiles."""

    graph: Callable[..., Any]
    fault: Fault
    cause: BaseException | None

    def __call__(self, *args: Any) -> Any:
        self.fault.record_fallback(_HOW, self.cause)
        return self.graph(*args)

    def serialize(self) -> NoReturn:
        """vLLM leaves a piece without this method out of the model that it saves, and its next start then crashes."""
        raise RuntimeError(f"gpuguard runs a piece of this model uncompiled ({self.fault.diagnosis.code})")


def patch(interface: ModuleType, patches: Patches) -> None:
    if not hasattr(interface, "EagerAdaptor"):
        return
    for name in ("InductorAdaptor", "InductorStandaloneAdaptor"):
        if adaptor := getattr(interface, name, None):
            patches.wrap(adaptor, "compile", functools.partial(_guard_compile, interface.EagerAdaptor))
            patches.wrap(adaptor, "load", _guard_load)


def _guard_compile(eager_adaptor: Any, compile_graph: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compile_graph)
    def compile(self: Any, /, *args: Any, **kwargs: Any) -> Any:  # (graph, inputs, options, ...)
        attempt, snapshot = functools.partial(compile_graph, self, *args, **kwargs), None
        if len(args) >= 2 and policy.is_guarded("compile"):
            with contained("compile", "copying a graph"):
                snapshot = eager_graph.Snapshot(args[0])
        if snapshot is None:
            return attempt()

        def eagerly(fault: Fault, cause: BaseException | None) -> tuple[_EagerPiece, None]:
            graph, _ = eager_adaptor().compile(snapshot.restore(lambda node: None), *args[1:], **kwargs)
            return _EagerPiece(graph, fault, cause), None  # with no handle, nothing reaches vLLM's cache

        return _build(attempt, eagerly, args[1])

    return compile


def _guard_load(load: Callable[..., Any]) -> Callable[..., Any]:
    """A graph in vLLM's cache needs Triton too. vLLM keeps whatever this returns for pieces of the same shape."""

    @functools.wraps(load)
    def guarded(self: Any, /, *args: Any, **kwargs: Any) -> Any:  # (handle, graph, inputs, ...)
        attempt = functools.partial(load, self, *args, **kwargs)
        if len(args) < 3 or not policy.is_guarded("compile"):
            return attempt()
        return _build(attempt, functools.partial(_EagerPiece, args[1]), args[2])

    return guarded


def _build(
    attempt: Callable[[], Any], eagerly: Callable[[Fault, BaseException | None], Any], inputs: Sequence[Any]
) -> Any:
    if "compile" in policy.settings.forced:
        return eagerly(forced_fault("compile", _WHERE), None)
    devices = frozenset(str(value.device) for value in inputs if isinstance(value, torch.Tensor))
    if known := _lasting.get(devices):
        return eagerly(known, None)
    try:
        return attempt()
    except Exception as error:
        if (fault := find_fault(error, "compile", _WHERE)) is None:
            raise
        if is_lasting(fault.diagnosis):
            _lasting.remember(devices, fault)
        return eagerly(fault, detached(error))
