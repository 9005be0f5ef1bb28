"""The fallback as it is called from outside, which torch.compile and torch.export see as single operators.

Traced through, the loops would be unrolled and compiled again for each packing, and Inductor could keep the scores.
"""

from typing import Any

import torch
from torch import Tensor

from gpuguard._core.dynamo import untraced
from gpuguard._core.operators import define, library

from . import chunked, eager
from .band import Band
from .blocks import Packing
from .first_order import final, own_autograd
from .problem import Problem

is_compiling = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", None) or torch._utils.is_compiling

_attend = untraced(eager.attend)
_attend_with_lse = untraced(eager.attend_with_lse)


def is_traced(tensor: Tensor) -> bool:
    return (
        is_compiling()
        or type(tensor).__name__ in ("FakeTensor", "FunctionalTensor")
        or torch._is_functional_tensor(tensor)
    )


def attend(problem: Problem) -> Tensor:
    if not is_traced(problem.query):
        return _attend(problem)
    seed = chunked.draw_seed(problem.query.device) if problem.dropout else None
    out: Tensor = torch.ops.gpuguard.attention(*_flatten(problem), seed)
    return out


def attend_with_lse(problem: Problem) -> chunked.Result:
    with torch.no_grad():
        out, lse = torch.ops.gpuguard.attention_with_lse(*_flatten(problem))
    return chunked.Result(out, lse)


def attend_with_lse_and_autograd(problem: Problem) -> chunked.Result:
    """The output has a gradient, and the log-sum-exp none."""
    if not is_traced(problem.query):
        return _attend_with_lse(problem)
    result = attend_with_lse(problem)
    learns = problem.query.requires_grad or problem.key.requires_grad or problem.value.requires_grad
    return chunked.Result(attend(problem), result.lse) if learns and torch.is_grad_enabled() else result


def gradients(problem: Problem, grad: Tensor, known: chunked.Result, *, for_bias: bool) -> list[Tensor]:
    """Those of the query, key and value, and then of the bias if it is wanted."""
    with torch.no_grad():
        return list(torch.ops.gpuguard.attention_backward(grad, *known, for_bias, *_flatten(problem), None))


_PROBLEM = (
    "Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? slopes, Tensor? query_starts, Tensor? key_starts, "
    "Tensor? key_lengths, Tensor? pages, Tensor? query_lengths, Tensor? key_rows, SymInt page_size, SymInt? before, "
    "SymInt? after, bool from_end, float scale, float dropout, bool may_fuse, float softcap, bool slopes_from_first_key"
)
_TENSOR_COUNT = _PROBLEM.count("Tensor")


def _flatten(problem: Problem) -> tuple[Any, ...]:
    packing = (None, None, None, None, 0, None, None) if problem.packing is None else problem.packing
    query_starts, key_starts, key_lengths, pages, page_size, query_lengths, key_rows = packing
    tensors = (problem.query, problem.key, problem.value, problem.bias, problem.slopes)
    lengths = (query_starts, key_starts, key_lengths, pages, query_lengths, key_rows, page_size)
    numbers = (problem.scale, problem.dropout, problem.may_fuse, problem.softcap, problem.slopes_from_first_key)
    return (*tensors, *lengths, *problem.band, *numbers)


def _unflatten(*arguments: Any) -> Problem:
    query, key, value, bias, slopes, *packing, query_lengths, key_rows = arguments[:_TENSOR_COUNT]
    page_size, before, after, from_end, scale, dropout, may_fuse, softcap, from_first_key = arguments[_TENSOR_COUNT:]
    packed = None if packing[0] is None else Packing._make((*packing, page_size, query_lengths, key_rows))
    band = Band(before, after, from_end)
    return Problem(query, key, value, scale, dropout, bias, band, packed, may_fuse, softcap, slopes, from_first_key)


def _forward(*arguments: Any) -> Tensor:
    *problem, seed = arguments
    with torch.no_grad():
        return eager.attend(_unflatten(*problem), None if seed is None else int(seed))


def _forward_with_lse(*arguments: Any) -> tuple[Tensor, Tensor]:
    with torch.no_grad():
        out, lse = eager.attend_with_lse(_unflatten(*arguments))
    return out, lse


def _backward(grad: Tensor, out: Tensor | None, lse: Tensor | None, for_bias: bool, *arguments: Any) -> list[Tensor]:
    """Unless the forward pass is given, it runs again, so that a fused kernel can use its own backward pass."""
    count = 4 if for_bias else 3
    with own_autograd():
        *flat, seed = (a.detach() if isinstance(a, Tensor) else a for a in arguments)
        inputs = flat[:count] = [(t.clone() if t.is_inference() else t).requires_grad_() for t in flat[:count]]
        if out is None or lse is None:
            again = eager.attend(_unflatten(*flat), None if seed is None else int(seed))
        else:
            again = eager.resume(_unflatten(*flat), chunked.Result(out.detach(), lse.detach()))
        # Fused kernels return slices of one buffer, and an operator's results must not share memory.
        return [g.clone(memory_format=torch.contiguous_format) for g in torch.autograd.grad(again, inputs, grad)]


def _empty_out(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query.new_empty(*query.shape[:-1], value.shape[-1])


def _empty_out_and_lse(query: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return _empty_out(query, *rest), eager.empty_lse(query)


def _empty_gradients(grad: Tensor, out: Any, lse: Any, for_bias: bool, *arguments: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in arguments[: 4 if for_bias else 3]]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        ctx.save_for_backward(*arguments[:_TENSOR_COUNT], arguments[-1])
        ctx.constants = arguments[_TENSOR_COUNT:-1]
        with torch._C._AutoDispatchBelowAutograd():
            return torch.ops.gpuguard.attention(*arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, seed = ctx.saved_tensors
        for_bias = ctx.needs_input_grad[3]
        with torch.no_grad():
            found = torch.ops.gpuguard.attention_backward(grad, None, None, for_bias, *tensors, *ctx.constants, seed)
        return *final(found, grad, *tensors), *[None] * (len(ctx.needs_input_grad) - len(found))


define("attention", f"({_PROBLEM}, Tensor? seed) -> Tensor", _forward, _empty_out)
define("attention_with_lse", f"({_PROBLEM}) -> (Tensor, Tensor)", _forward_with_lse, _empty_out_and_lse)
define(
    "attention_backward",
    f"(Tensor grad, Tensor? out, Tensor? lse, bool for_bias, {_PROBLEM}, Tensor? seed) -> Tensor[]",
    _backward,
    _empty_gradients,
)
library.impl("attention", untraced(_Differentiable.apply), "Autograd")
