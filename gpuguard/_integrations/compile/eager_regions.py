"""Dynamo's operators over subgraphs, which are written for AOTAutograd to trace, as eager code."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import checkpoint

from .eager_operators import ATTENTION
from .eager_state import calls_in, restoring_state

_RUNNER = "_gpuguard_checkpointed"
_NORMS = ("batch_norm", "instance_norm")  # they update their statistics unseen by the tensors' versions


def make_eager(node: fx.Node) -> None:
    if node.op != "call_function" or not isinstance(node.target, torch._ops.HigherOrderOperator):
        return
    name = node.target.__name__
    if name in ("tag_activation_checkpoint", "wrap_activation_checkpoint"):
        written = tuple(index for index, value in enumerate(node.args[1:]) if _is_ever_written(value))
        node.target, node.args = _checkpoint, (written, *node.args)
    elif name in ATTENTION:
        from . import eager_flex

        node.target = getattr(eager_flex, name)
    elif name in _INLINED:
        node.target = _INLINED[name]


def _is_ever_written(node: object) -> bool:
    """Whether the graph changes this tensor in place, before the region, within it or after it."""
    example = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    return isinstance(example, Tensor) and not example.is_inference() and example._version > 0


def _checkpoint(written: tuple[int, ...], body: fx.GraphModule, *args: Any, **options: Any) -> Any:
    """Dynamo's own only tags ops: run as it is, it recomputes dropout with other numbers, or keeps everything."""
    if _RUNNER not in vars(body):
        vars(body)[_RUNNER] = _Checkpointed(body)
    return vars(body)[_RUNNER](written, args, options)


class _Checkpointed:
    """Like Inductor, and unlike `checkpoint` itself, it changes buffers once: the second run works on copies."""

    def __init__(self, body: fx.GraphModule) -> None:
        self._body = body
        self._run = restoring_state(body.forward, body)  # `checkpoint` ends the second run with an exception
        self._has_norm = any(norm in call for call in calls_in(body) for norm in _NORMS)

    def __call__(self, written: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if not torch.is_grad_enabled():
            return self._run(*args)
        originals = {i: value for i, value in enumerate(args) if i in written or self._is_statistic(value)}
        if _share_memory(originals.values()):  # their copies would not
            return self._run(*args)
        buffers = {name: _copy(buffer) for name, buffer in self._body.named_buffers()}  # before torch 2.5
        copied, is_first = tuple(originals), True

        def run(*saved: Any) -> Any:
            nonlocal is_first
            if is_first:
                is_first = False
                return self._run(*[originals.pop(index, value) for index, value in enumerate(saved)])
            inputs = [_copy(value) if index in copied else value for index, value in enumerate(saved)]
            with torch.nn.utils.stateless._reparametrize_module(self._body, {k: _copy(v) for k, v in buffers.items()}):
                return self._run(*inputs)

        options = {**options, "use_reentrant": False, "preserve_rng_state": True}
        if context_fn := self._body.meta.get("_checkpoint_context_fn"):
            options["context_fn"] = context_fn
        before = [_copy(value) if index in copied else value for index, value in enumerate(args)]
        return checkpoint(run, *before, **options)

    def _is_statistic(self, value: object) -> bool:
        return self._has_norm and isinstance(value, Tensor) and value.dim() == 1 and not value.requires_grad


def _copy(tensor: Tensor) -> Tensor:
    with _disable_current_modes():  # selective checkpointing expects the same ops in both runs
        return tensor.clone()


def _share_memory(tensors: Iterable[Tensor]) -> bool:
    bases = [id(tensor if tensor._base is None else tensor._base) for tensor in tensors]
    return len(set(bases)) < len(bases)


def _invoke_subgraph(body: fx.GraphModule, _identifier: str, *operands: Any) -> Any:
    is_packed = len(operands) == 1 and isinstance(operands[0], (list, tuple))  # torch 2.6
    return body(*operands[0] if is_packed else operands)


def _cond(predicate: Any, if_true: fx.GraphModule, if_false: fx.GraphModule, operands: Any) -> Any:
    if torch._C._are_functorch_transforms_active():  # the predicate may be a whole batch
        return torch.ops.higher_order.cond(predicate, if_true, if_false, operands)
    return (if_true if predicate else if_false)(*operands)


def _plain_call(body: fx.GraphModule, *operands: Any, **_: Any) -> Any:
    return body(*operands)


def _with_hints(body: fx.GraphModule, args: Any, kwargs: Any, **_: Any) -> Any:
    return body(*args, **kwargs)


# Called eagerly, these have no backward pass, or trace one on every call.
_INLINED: dict[str, Callable[..., Any]] = {
    "invoke_subgraph": _invoke_subgraph,
    "cond": _cond,
    "invoke_quant": _plain_call,
    "foreach_map": _plain_call,
    "hints_wrapper": _with_hints,
}
