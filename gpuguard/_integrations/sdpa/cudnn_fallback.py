"""The two directions of aten's cuDNN attention. They take its arguments by name, and run below autograd."""

from typing import Any

import torch
from torch import Tensor

from gpuguard._attention import chunked

from .fallback import SdpaCall

OUR_DROPOUT = -1  # in the place of the random stream's offset, which cuDNN never makes negative


def _call(given: dict[str, Any]) -> SdpaCall:
    tensors = (given["query"], given["key"], given["value"], given.get("attn_bias"))
    return SdpaCall(*tensors, given["dropout_p"], given["is_causal"], given["scale"], enable_gqa=True)


def drew_dropout(given: dict[str, Any]) -> bool:
    """Whether the forward pass of this backward one was the fallback's, with a dropout that cuDNN cannot replay."""
    return bool(given["dropout_p"]) and int(given["philox_offset"]) == OUR_DROPOUT


def forward(given: dict[str, Any]) -> tuple[Any, ...]:
    call = _call(given)
    device = call.query.device
    # Compiled graphs insist on the layouts that torch's own description of the operator gives.
    described = torch.ops.aten._scaled_dot_product_cudnn_attention(**{k: _on_meta(v) for k, v in given.items()})
    results = [torch.empty_like(r, device=device) if isinstance(r, Tensor) else r for r in described]
    out, lse, seed, offset = results[0], results[1], results[-3], results[-2]
    offset.fill_(OUR_DROPOUT)
    seed.copy_(chunked.draw_seed(device) if call.dropout_p else seed.new_zeros(()))
    recipe = call.recipe(int(seed) if call.dropout_p else 0)
    out.copy_(chunked.forward(*call.broadcast(), recipe, lse.view(*out.shape[:-1], 1)))
    return tuple(results)


def backward(given: dict[str, Any]) -> tuple[Tensor, ...]:
    call = _call(given)
    recipe = call.recipe(int(given["philox_seed"]) if call.dropout_p else 0)
    gradients = chunked.backward(given["grad_out"], *call.broadcast(), recipe)
    # Heads that share a key or a value add up their gradients.
    return tuple(
        torch.empty_like(tensor).copy_(gradient.unflatten(1, (tensor.shape[1], -1)).sum(2))
        for tensor, gradient in zip(call[:3], gradients[:3], strict=True)
    )


def _on_meta(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
