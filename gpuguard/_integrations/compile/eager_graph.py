"""Running a captured graph with eager kernels, after Inductor has failed on it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from gpuguard._core.ladder import CannotApply

from . import cuda_graphs, eager_operators, eager_overrides, eager_regions, eager_state
from .snapshot import Snapshot as Snapshot


def eager_forward(snapshot: Snapshot, inputs: Sequence[Any]) -> Callable[..., Any]:
    """This and `eager_backward` raise CannotApply where eager kernels would give something else."""
    eager_operators.check(snapshot)
    module = snapshot.restore(_make_eager)
    return eager_overrides.without_overrides(eager_state.restoring_state(module.forward, module), inputs)


def _make_eager(node: fx.Node) -> None:
    eager_regions.make_eager(node)
    eager_state.track_inference_mode(node)


def _check_strides(snapshot: Snapshot, example_inputs: Sequence[Any]) -> None:
    traced = (node.meta.get("val") for node in snapshot.graph.nodes if node.op == "placeholder")
    is_restrided = any(
        str(before.stride()) != str(now.stride())  # as text, since comparing symbolic sizes would add guards
        for before, now in zip(traced, example_inputs, strict=False)
        if isinstance(before, torch.Tensor) and isinstance(now, torch.Tensor)
    )
    if is_restrided and snapshot.uses(["as_strided"]):
        raise CannotApply("it addresses memory by strides, and Inductor has changed the layout of what it saved")


def eager_backward(snapshot: Snapshot, inputs: Sequence[Any], forward_device: Any) -> Callable[..., Any]:
    """`forward_device` is Inductor's note of where a CUDA graph holds the forward pass."""
    eager_operators.check(snapshot)
    _check_strides(snapshot, inputs)
    graph = snapshot.restore(_make_backward_eager).forward

    def run(*args: Any) -> Any:
        cuda_graphs.mark_running_backward(forward_device)
        with torch._C._DisableAutocast():  # the casts are already in the graph
            return graph(*args)

    return run


def _make_backward_eager(node: fx.Node) -> None:
    eager_regions.make_eager(node)
    if node.target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
        node.target = torch.ops.aten.reshape.default  # what the forward pass saved has Inductor's strides
