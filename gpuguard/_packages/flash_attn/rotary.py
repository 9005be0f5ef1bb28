"""Rotary embeddings as torch ops: `flash_attn.layers.rotary` and its Triton kernel. Dynamo traces this module."""

from typing import Any

import torch
from torch import Tensor

from .fallback import sequence_of_each

Offsets = int | Tensor


def rotate(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, *, interleaved: bool, sign: int = 1) -> Tensor:
    """`x` is `[*tokens, head, feature]`. As in the kernel, a position beyond the tables is left unturned."""
    wide = torch.float64 if x.dtype == torch.float64 else torch.float32
    is_listed, rows = (positions < cos.shape[0])[..., None, None], positions.clamp(max=cos.shape[0] - 1)
    cos = torch.where(is_listed, cos.detach()[rows].unsqueeze(-2).to(wide), 1)
    sin = torch.where(is_listed, sin.detach()[rows].unsqueeze(-2).to(wide) * sign, 0)
    size = 2 * cos.shape[-1]
    pair_at = -1 if interleaved else -2
    first, second = x[..., :size].to(wide).unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(pair_at)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], pair_at).flatten(-2).to(x.dtype)
    return turned if size == x.shape[-1] else torch.cat([turned, x[..., size:]], -1)


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: Offsets = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    if cu_seqlens is None:
        batch, length, _, size = x.shape
        sequences, positions = torch.arange(batch, device=x.device)[:, None], torch.arange(length, device=x.device)
    else:
        assert max_seqlen is not None, "If cu_seqlens is passed in, then max_seqlen must be passed"
        (count, _, size), batch, length = x.shape, cu_seqlens.shape[0] - 1, max_seqlen
        sequences, positions = sequence_of_each(count, cu_seqlens)
    assert sin.shape == cos.shape
    assert 2 * cos.shape[1] <= size, "rotary_dim must be <= headdim"
    assert cos.shape[0] >= length, "seqlen_ro must be >= seqlen"
    if isinstance(seqlen_offsets, Tensor):
        assert seqlen_offsets.shape == (batch,)
        assert seqlen_offsets.dtype in (torch.int32, torch.int64)
        seqlen_offsets = seqlen_offsets[sequences]
    else:
        assert seqlen_offsets + length <= cos.shape[0]
    turned = rotate(x, cos, sin, positions + seqlen_offsets, interleaved=interleaved, sign=-1 if conjugate else 1)
    return x.copy_(turned) if inplace else turned


def _overwritten(x: Tensor, turned: Tensor) -> Tensor:
    """The kernel writes behind autograd's back, so it also takes a leaf or a view. The gradient goes by the result."""
    if not (x.requires_grad and torch.is_grad_enabled()):
        return x.copy_(turned)
    x.data.copy_(turned.detach())
    return turned


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: Offsets = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    turned = apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved)
    return _overwritten(x, turned) if inplace else turned


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: Offsets = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    if qkv.dim() == 5:
        assert qkv.shape[2] == 3
        q, k, v = qkv.unbind(2)
    else:
        assert num_heads_q is not None
        key_heads = (qkv.shape[2] - num_heads_q) // 2
        assert qkv.shape[2] == num_heads_q + 2 * key_heads
        q, k, v = qkv.split([num_heads_q, key_heads, key_heads], 2)
    q = apply_rotary_emb(q, cos, sin, interleaved, False, seqlen_offsets)
    key_tables = (cos if cos_k is None else cos_k, sin if sin_k is None else sin_k)
    k = apply_rotary_emb(k, *key_tables, interleaved, False, seqlen_offsets)
    return _overwritten(qkv, torch.cat([q, k, v], 2).view(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: Offsets = 0
) -> Tensor:
    assert kv.shape[2] == 2
    k, v = kv.unbind(2)
    return _overwritten(kv, torch.stack([apply_rotary_emb(k, cos, sin, interleaved, False, seqlen_offsets), v], 2))


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    pair_at = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(pair_at)
    return torch.stack([-second, first], pair_at).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """The tables hold just these positions, perhaps for each batch entry, and they get a gradient."""
    size = 2 * cos.shape[-1]
    assert size <= x.shape[-1]
    cos, sin = (torch.stack([each, each], -1 if interleaved else -2).flatten(-2).unsqueeze(-2) for each in (cos, sin))
    return torch.cat([x[..., :size] * cos + rotate_half(x[..., :size], interleaved) * sin, x[..., size:]], -1)


class RotaryEmbedding(torch.nn.Module):
    """Models subclass this and read its private tables, so those keep upstream's names. `scale_base` turns on XPos."""

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
        *,
        pos_idx_in_fp32: bool = True,  # earlier releases took it; positions are always float32
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        decay = (self._even_features(device) + 0.4 * dim) / (1.4 * dim)
        self.register_buffer("scale", None if scale_base is None else decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _even_features(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, device=device, dtype=torch.float32)

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return torch.pow(self.base, self._even_features(device) / self.dim).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        kept = self._cos_cached
        fits = kept is not None and seqlen <= self._seq_len_cached and (kept.device, kept.dtype) == (device, dtype)
        if fits:
            return
        self._seq_len_cached = seqlen
        frequencies = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, device=device, dtype=torch.float32)[:, None]
        cos, sin = (positions * frequencies).cos(), (positions * frequencies).sin()
        if self.scale is not None and self.scale_base is not None:
            decay = self.scale ** ((positions.to(self.scale.dtype) - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (cos / decay).to(dtype), (sin / decay).to(dtype)
            cos, sin = cos * decay, sin * decay
        self._cos_cached, self._sin_cached = cos.to(dtype), sin.to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: Offsets = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        elif isinstance(seqlen_offset, int):
            self._update_cos_sin_cache(qkv.shape[1] + seqlen_offset, qkv.device, qkv.dtype)
        tables = (self._cos_cached, self._sin_cached)
        key_tables = tables if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *tables, *key_tables, self.interleaved, seqlen_offset, num_heads_q)
        query = apply_rotary_emb(qkv, *tables, self.interleaved, True, seqlen_offset)
        return query, apply_rotary_emb_kv_(kv, *key_tables, self.interleaved, seqlen_offset)


apply_rotary_emb_func = apply_rotary_emb
