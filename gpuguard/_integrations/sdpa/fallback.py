"""scaled_dot_product_attention, computed without the backend that torch chose."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpuguard._attention import chunked, traceable
from gpuguard._attention.band import CAUSAL, EVERYTHING
from gpuguard._attention.problem import Problem

HAS_CPU_FLASH = hasattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu")


class SdpaCall(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    def is_valid(self) -> bool:
        """Whether the math backend would take it, or the memory-efficient one, which allows a mask with `is_causal`."""
        query, key, value, mask = self[:4]
        if not query.is_floating_point() or min(query.dim(), key.dim(), value.dim()) < (3 if self.enable_gqa else 2):
            return False
        if any(t.dtype != query.dtype or t.device != query.device or t.layout != torch.strided for t in (key, value)):
            return False
        if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2] or not 0 <= self.dropout_p <= 1:
            return False
        if self.enable_gqa and any(not t.shape[-3] or query.shape[-3] % t.shape[-3] for t in (key, value)):
            return False
        if mask is not None and (
            mask.device != query.device or mask.dtype not in (query.dtype, torch.bool, torch.float)
        ):
            return False
        try:
            self.broadcast()
        except RuntimeError:
            return False
        return True

    def broadcast(self) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The query, key, value and mask, with the same leading dimensions."""
        query, key, value, mask = self[:4]
        if self.enable_gqa:
            key, value = (_repeat_heads(tensor, query.shape[-3]) for tensor in (key, value))
        leading = query.shape[:-2]
        if key.shape[:-2] != leading or value.shape[:-2] != leading:
            leading = torch.broadcast_tensors(*(t[..., :0, :0] for t in (query, key, value)))[0].shape[:-2]
            query, key, value = (tensor.expand(*leading, -1, -1) for tensor in (query, key, value))
        return query, key, value, None if mask is None else mask.expand(*leading, query.shape[-2], key.shape[-2])

    def recipe(self, seed: int = 0) -> chunked.Recipe:
        scale = float(self.query.shape[-1]) ** -0.5 if self.scale is None else self.scale
        return chunked.Recipe(CAUSAL if self.is_causal else EVERYTHING, scale, self.dropout_p, seed)


def _repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    shape = tensor.shape
    return tensor.unsqueeze(-3).expand(*shape[:-2], heads // shape[-3], -1, -1).flatten(-4, -3)


def attention(call: SdpaCall) -> Tensor:
    """Programs `view` the result, so it is laid out as by the fused kernels, which take only four dimensions."""
    query, key, value, mask = call.broadcast()
    if torch._C._are_functorch_transforms_active():  # they cannot see into a hand-written backward pass
        return _math(query, key, value, mask, call)
    if query.dim() == 4:
        return _batched(query, key, value, mask, call.recipe())
    return _batched(query[None], key[None], value[None], mask, call.recipe())[0].contiguous()


def by_cpu_flash(call: SdpaCall) -> Tensor:
    """For tensors on the card too, where its kernel is borrowed."""
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    mask = _additive(call.attn_mask, call.query)
    out: Tensor = flash(*call[:3], call.dropout_p, call.is_causal, attn_mask=mask, scale=call.scale)[0]
    return out


def _additive(mask: Tensor | None, query: Tensor) -> Tensor | None:
    return torch.where(mask, query.new_zeros(()), -torch.inf) if mask is not None and mask.dtype == torch.bool else mask


def _batched(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, recipe: chunked.Recipe) -> Tensor:
    bias = None if mask is None else mask.expand(*query.shape[:-1], -1)
    query, key, value = (tensor.movedim(-2, 1) for tensor in (query, key, value))
    problem = Problem(query, key, value, recipe.scale, recipe.dropout, bias, recipe.band, may_fuse=False)
    return traceable.attend(problem).movedim(1, -2)


def _math(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, call: SdpaCall) -> Tensor:
    """torch's own, whose memory is quadratic."""
    mask = _additive(mask, query)
    math = torch.ops.aten._scaled_dot_product_attention_math
    out: Tensor = math(query, key, value, mask, call.dropout_p, call.is_causal, scale=call.scale)[0]
    return out
