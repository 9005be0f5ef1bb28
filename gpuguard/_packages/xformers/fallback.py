"""xformers' attention functions, computed without its kernels. `inputs` is its `Inputs`, already validated.

Dynamo traces this module.
"""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from gpuguard._attention import traceable
from gpuguard._attention.chunked import Result
from gpuguard._attention.problem import Problem

from . import biases

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

# "flat" is `[batch, *heads, query]`. "by-block" is `[block, *heads, longest block]`, for packed sequences.
LseLayout = Literal["flat", "by-block"]


def bias_shape(inputs: Any) -> tuple[int, ...]:
    query = inputs.query.shape
    return (query[0], *query[2:-1], query[1], inputs.key.shape[1])


def input_error(inputs: Any) -> str:
    """What is wrong with inputs that xformers lets through for its kernels to reject, or ""."""
    query, bias = inputs.query, biases.dense_part(inputs.attn_bias)
    if not (query.dtype.is_floating_point and (getattr(inputs, "output_dtype", None) or query.dtype).is_floating_point):
        return "Attention takes and returns floating-point tensors"
    if isinstance(inputs.scale, str):
        return "The scale must be a number"
    if bias is None or (bias.dtype == query.dtype and bias.device == query.device and bias.shape == bias_shape(inputs)):
        return ""
    return "The attention bias must have the query's dtype and device, and the shape of the scores"


def why_no_fallback(inputs: Any) -> str:
    """What is in these inputs that cannot be matched exactly, or ""."""
    if inputs.query.dtype not in DTYPES or inputs.key.dtype not in DTYPES or hasattr(inputs.query, "dequant_func"):
        return "quantised inputs"
    if getattr(inputs, "k_fp8_scale_shift", None) is not None:
        return "quantised inputs"
    return "" if biases.is_known(inputs.attn_bias) else "a bias class whose meaning gpuguard does not know"


def attention(inputs: Any) -> Tensor:
    dtype = _output_dtype(inputs)
    return _like_query(traceable.attend(_problem(inputs, dtype)), inputs).to(dtype)


def attention_with_lse(inputs: Any, layout: LseLayout, multiple: int = 1) -> tuple[Tensor, Tensor]:
    """The log-sum-exp is padded with infinity, to a length that is a `multiple`."""
    dtype = _output_dtype(inputs)
    out, lse = traceable.attend_with_lse(_problem(inputs, dtype))
    lse = lse.squeeze(-1)
    if layout == "by-block":
        lse = torch.nn.utils.rnn.pad_sequence(lse[0].split(_block_lengths(inputs)), True, math.inf)
    lse = torch.nn.functional.pad(lse.movedim(1, -1), (0, -lse.shape[1] % multiple), value=math.inf)
    return _like_query(out, inputs).to(dtype), lse.contiguous()


def gradients(inputs: Any, grad: Tensor, out: Tensor, lse: Tensor) -> list[Tensor]:
    """Those of the query, key and value, and then of a tensor bias that requires one. `lse` has either layout."""
    problem = _problem(inputs, inputs.query.dtype)
    lse = _lse_by_position(lse, inputs)
    shape = (*problem.query.shape[:-1], problem.value.shape[-1])
    if grad.shape != out.shape or out.shape != (*inputs.query.shape[:-1], shape[-1]) or lse.shape != shape[:-1]:
        raise ValueError(
            f"Input tensors have incompatible shapes: grad {tuple(grad.shape)}, output {tuple(out.shape)}, "
            f"lse by position {tuple(lse.shape)}, query {tuple(inputs.query.shape)}"
        )
    known = Result(out.reshape(shape), lse.unsqueeze(-1))
    for_bias = isinstance(inputs.attn_bias, Tensor) and inputs.attn_bias.requires_grad
    found = traceable.gradients(problem, grad.reshape(shape), known, for_bias=for_bias)
    likes = (inputs.query, inputs.key, inputs.value, inputs.attn_bias)
    return [gradient.reshape(likes[index].shape) for index, gradient in enumerate(found)]


def _output_dtype(inputs: Any) -> torch.dtype:
    dtype: torch.dtype = inputs.query.dtype
    if getattr(inputs, "is_partial", False):
        dtype = torch.promote_types(dtype, torch.float32)
    return getattr(inputs, "output_dtype", None) or dtype


def _problem(inputs: Any, output_dtype: torch.dtype) -> Problem:
    query, key, value, bias = inputs.query, inputs.key, inputs.value, biases.dense_part(inputs.attn_bias)
    if output_dtype != query.dtype:
        wide = torch.promote_types(query.dtype, output_dtype)
        query, key, value = query.to(wide), key.to(wide), value.to(wide)
    if query.dim() == 3:
        query, key, value = query.unsqueeze(2), key.unsqueeze(2), value.unsqueeze(2)
        bias = None if bias is None else bias.unsqueeze(1)
    scale = query.shape[-1] ** -0.5 if inputs.scale is None else inputs.scale
    pattern = (bias, biases.band(inputs.attn_bias), biases.packing(inputs.attn_bias))
    return Problem(query, key, value, float(scale), float(inputs.p), *pattern)


def _like_query(out: Tensor, inputs: Any) -> Tensor:
    return out.squeeze(2) if inputs.query.dim() == 3 else out


def _block_lengths(inputs: Any) -> list[int]:
    starts = inputs.attn_bias.q_seqinfo.seqstart_py
    return [starts[block + 1] - starts[block] for block in range(len(starts) - 1)]


def _lse_by_position(lse: Tensor, inputs: Any) -> Tensor:
    lse = lse.movedim(-1, 1)
    if biases.is_packed(inputs.attn_bias) and lse.shape[0] == len(lengths := _block_lengths(inputs)):
        return torch.cat([lse[block, :length] for block, length in enumerate(lengths)]).unsqueeze(0)
    return lse[:, : inputs.query.shape[1]]
