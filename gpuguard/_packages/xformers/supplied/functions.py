"""xformers' attention functions, with its signatures and the errors that it raises for invalid inputs."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpuguard._attention.traceable import is_compiling
from gpuguard._core import notices, policy
from gpuguard._core.dynamo import constant, untraced
from gpuguard._core.ladder import Fault, forced_fault
from gpuguard._packages.xformers import biases, fallback

from .attn_bias import BlockDiagonalMask, LowerTriangularMask

WHERE = "xformers.ops.memory_efficient_attention"


@functools.cache
def missing_attention() -> Fault:
    import xformers

    from gpuguard._diagnosis.catalogue import describe
    from gpuguard._diagnosis.commands import this_shell
    from gpuguard._packages.xformers.builds import mslk_for

    fix = "mslk has no build for the CPU. Call torch's scaled_dot_product_attention instead."
    if build := torch.version.cuda or torch.version.hip:
        variant = "cu" + build.replace(".", "") if torch.version.cuda else "rocm" + ".".join(build.split(".")[:2])
        fix = this_shell().fix(mslk_for(variant))
    diagnosis = describe(
        "xformers-dependency",
        summary=f"xformers {xformers.__version__} keeps its attention in the mslk package, which does not import.",
        fix=fix,
        torch=torch.__version__,
        error=getattr(xformers.ops, "_MSLK_ERROR", None),
    )
    return Fault(diagnosis, "xformers", WHERE, AttributeError)


def _notice() -> notices.Notice:
    return notices.Notice(forced_fault("xformers", WHERE) if policy.is_forced("xformers") else missing_attention())


@constant
def gpuguard_register_supplied() -> str:
    return notices.register(_notice())


@untraced
def _announce() -> None:
    if policy.is_guarded("xformers"):  # otherwise the program took the name earlier, and has no other to call
        _notice().give()


@dataclass
class Inputs:
    query: Tensor
    key: Tensor
    value: Tensor
    attn_bias: Any = None
    p: float = 0.0
    scale: float | None = None
    output_dtype: torch.dtype | None = None
    is_partial: bool = False

    def validate_inputs(self) -> None:
        query, key, value, bias = self.query, self.key, self.value, self.attn_bias
        if query.dim() not in (3, 4, 5) or key.dim() != query.dim() or value.dim() != query.dim():
            raise ValueError(f"Query, key and value must all have 3, 4 or 5 dimensions: {self._shapes()}")
        if key.device != query.device or value.device != query.device:
            raise ValueError("Query, key and value must be on the same device")
        if not (key.dtype == value.dtype and key.dtype in (query.dtype, torch.int32)):
            raise ValueError(f"Query, key and value must have one dtype: {query.dtype}, {key.dtype}, {value.dtype}")
        if not 0 <= self.p <= 1:
            raise ValueError(f"Invalid dropout probability: p={self.p}")
        if why_no_fallback := fallback.why_no_fallback(self):
            error = NotImplementedError(f"No attention operator takes {why_no_fallback}")
            missing_attention().give_up(error, f"the fallback cannot match {why_no_fallback}")
            raise error
        if key.shape[:-1] != value.shape[:-1] or (key.shape[0], *key.shape[2:]) != (query.shape[0], *query.shape[2:]):
            raise ValueError(f"Incompatible shapes for attention inputs, which do not broadcast: {self._shapes()}")
        is_plain = bias is None or isinstance(bias, Tensor) or type(bias) is LowerTriangularMask
        if query.dim() == 3 and not is_plain:
            raise ValueError(f"A {type(bias).__name__} needs inputs with a dimension for the heads")
        if isinstance(bias, BlockDiagonalMask) and query.shape[0] != 1:
            raise ValueError(f"A block-diagonal bias needs a batch of 1: {self._shapes()}")
        dense = biases.dense_part(bias)
        if dense is not None and dense.shape != fallback.bias_shape(self):
            raise ValueError(f"Invalid shape for attention bias: {dense.shape} (expected {fallback.bias_shape(self)})")
        if message := fallback.input_error(self):
            raise RuntimeError(message)

    def _shapes(self) -> str:
        return f"query {tuple(self.query.shape)}, key {tuple(self.key.shape)}, value {tuple(self.value.shape)}"


def _accepted(*arguments: Any, takes_dropout: bool = True) -> Inputs:
    inputs = Inputs(*arguments)
    if inputs.p != 0 and not takes_dropout:
        raise NotImplementedError("Only memory_efficient_attention and its _forward variant support dropout")
    inputs.validate_inputs()
    if is_compiling():
        inputs.query = notices.emit_at_runtime(gpuguard_register_supplied(), inputs.query)
    else:
        _announce()
    return inputs


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Any = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    return fallback.attention(_accepted(query, key, value, attn_bias, p, scale, output_dtype))


def memory_efficient_attention_forward(*args: Any, **kwargs: Any) -> Tensor:
    with torch.no_grad():
        return memory_efficient_attention(*args, **kwargs)


def memory_efficient_attention_forward_requires_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Any = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    inputs = _accepted(query, key, value, attn_bias, p, scale, output_dtype, takes_dropout=False)
    return fallback.attention_with_lse(inputs, "flat")


def memory_efficient_attention_partial(query: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    kwargs["output_dtype"] = kwargs.get("output_dtype") or torch.promote_types(query.dtype, torch.float32)
    return memory_efficient_attention_forward_requires_grad(query, *args, **kwargs)


def memory_efficient_attention_backward(
    grad: Tensor,
    output: Tensor,
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Any = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
) -> tuple[Tensor, ...]:
    inputs = _accepted(query, key, value, attn_bias, p, scale, takes_dropout=False)
    return tuple(fallback.gradients(inputs, grad, output, lse)[:3])


def merge_attentions(
    attn_split: Tensor | Sequence[Tensor],
    lse_split: Tensor | Sequence[Tensor],
    write_lse: bool = True,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The attention over all keys, from the partial results over disjoint sets of them."""
    outs, lses = torch.stack(list(attn_split)), torch.stack(list(lse_split))
    if lses.movedim(-1, 2).shape != outs.shape[:-1]:
        raise ValueError(f"Incompatible shapes: outputs {tuple(outs.shape)}, log-sum-exps {tuple(lses.shape)}")
    # Where no part saw a key, every output is zero, and any finite shares will do.
    shares = lses.masked_fill(lses.isneginf().all(0), 0).softmax(0)
    out = (outs * shares.movedim(-1, 2).unsqueeze(-1)).sum(0)
    return out.to(output_dtype or outs.dtype), lses.logsumexp(0) if write_lse else None
