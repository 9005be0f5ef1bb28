"""`flash_attn_with_kvcache`: append to the cache, then attend to it. Dynamo traces this module."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpuguard._attention.arguments import require
from gpuguard._attention.blocks import Packing
from gpuguard._attention.traceable import is_traced

from . import fallback
from .call import FIELDS, FlashCall
from .rotary import rotate


class Update(NamedTuple):
    """All that goes into the cache, worked out and checked before any of it is written."""

    call: FlashCall  # with the queries and the new keys rotated
    places: tuple[Tensor, Tensor] | None  # each new key's entry or page, and its position there
    packing: Packing | None
    length: int | None  # where every sequence has this many keys, and needs no packing


def plan(call: FlashCall) -> Update:
    device, batch = call.q.device, call.batch_size()
    before = call.capacity() if call.cache_seqlens is None else call.cache_seqlens
    starts = before if isinstance(before, Tensor) else torch.full((batch,), before, dtype=torch.int32, device=device)
    added = 0 if call.k_new is None else call.k_new.shape[1]
    ends = starts + (added if call.k_new is None or call.cu_seqlens_k_new is None else call.cu_seqlens_k_new.diff())
    rows = torch.arange(batch, device=device) if call.cache_batch_idx is None else call.cache_batch_idx.long()
    if not is_traced(call.q):
        _check_bounds(call, starts, ends, rows)
    places = None
    if call.k_new is not None:
        call, places = _place_new_keys(call, call.k_new, starts, rows)
    indexes = (call.cache_batch_idx, call.cache_leftpad, call.block_table, call.cu_seqlens_q, call.cu_seqlens_k_new)
    is_even = not isinstance(before, Tensor) and not [index for index in indexes if index is not None]
    if is_even and before + added >= call.q.shape[1]:  # with fewer keys than queries, the cache's size bounds a window
        return Update(call, places, None, before + added)
    return Update(call, places, _packing(call, ends, rows), None)


def _check_bounds(call: FlashCall, starts: Tensor, ends: Tensor, rows: Tensor) -> None:
    """The kernel checks none of this, and would write outside the cache."""
    padding = torch.zeros_like(starts) if call.cache_leftpad is None else call.cache_leftpad
    lengths = torch.stack([padding, starts, ends, rows]).tolist()
    capacity, entries = call.capacity(), (call.k if call.block_table is None else call.block_table).shape[0]
    for pad, start, end, row in zip(*lengths, strict=True):
        fits = 0 <= pad <= end <= capacity and 0 <= start <= end
        require(fits, f"A sequence would take positions {pad} to {end} of a KV cache that has {capacity}", ValueError)
        require(0 <= row < entries, f"cache_batch_idx holds {row}, but the KV cache has {entries} entries", ValueError)
    if call.block_table is not None:
        page_starts = torch.arange(0, capacity, call.k.shape[1], device=ends.device)
        used = torch.where(page_starts < ends[:, None], call.block_table[rows], 0)
        is_inside = ((used >= 0) & (used < call.k.shape[0])).all()
        require(is_inside, f"block_table names a page outside the {call.k.shape[0]} of the KV cache", ValueError)
    if call.k_new is not None and call.cu_seqlens_k_new is not None:
        is_whole = call.cu_seqlens_k_new[[0, -1]].tolist() == [0, call.k_new.shape[0]]
        require(is_whole, "cu_seqlens_k_new must run from 0 to the number of new keys", ValueError)


def _tokens(tensor: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each token's sequence, and its position among the new ones, in shapes that broadcast to the tokens'."""
    if cu_seqlens is not None:
        return fallback.sequence_of_each(tensor.shape[0], cu_seqlens)
    sequences = torch.arange(tensor.shape[0], device=tensor.device)
    return sequences[:, None], torch.arange(tensor.shape[1], device=tensor.device)


def _place_new_keys(
    call: FlashCall, keys: Tensor, starts: Tensor, rows: Tensor
) -> tuple[FlashCall, tuple[Tensor, Tensor]]:
    sequences, offsets = _tokens(keys, call.cu_seqlens_k_new)
    positions = starts[sequences] + offsets
    if call.block_table is None:
        places = rows[sequences], positions
    else:
        page_size = call.k.shape[1]
        places = call.block_table[rows[sequences], positions // page_size].long(), positions % page_size
    if call.rotary_cos is None or call.rotary_sin is None:
        return call, places
    first = starts if call.rotary_seqlens is None else call.rotary_seqlens
    tables = (call.rotary_cos, call.rotary_sin)
    keys = rotate(keys.detach(), *tables, first[sequences] + offsets, interleaved=call.rotary_interleaved)
    sequences, offsets = _tokens(call.q, call.cu_seqlens_q)
    band = fallback.band(call)
    if band.after is None and (band.before is None or band.before >= call.capacity()):
        offsets = torch.zeros_like(offsets)  # without a mask, every query counts as the first new token
    query = rotate(call.q.detach(), *tables, first[sequences] + offsets, interleaved=call.rotary_interleaved)
    return _with(call, q=query, k_new=keys), places


def _packing(call: FlashCall, ends: Tensor, rows: Tensor) -> Packing:
    query_starts = call.cu_seqlens_q
    if query_starts is None:
        query_starts = torch.arange(call.batch_size() + 1, device=ends.device) * call.q.shape[1]
    padding = call.cache_leftpad
    lengths = ends if padding is None else ends - padding
    if call.block_table is None:
        return Packing(query_starts, padding, lengths, None, 0, query_starts.diff(), rows)
    return Packing(query_starts, padding, lengths, call.block_table[rows], call.k.shape[1], query_starts.diff(), None)


def run(update: Update) -> tuple[Tensor, Tensor | None]:
    """Like the kernel, it has no gradient."""
    call = update.call
    with torch.no_grad():
        if update.places is not None:
            assert call.k_new is not None
            assert call.v_new is not None
            _write(call.k, update.places, call.k_new)
            _write(call.v, update.places, call.v_new)
        if update.length is not None:
            batch, length = call.q.shape[0], update.length
            call = _with(call, k=call.k[:batch, :length], v=call.v[:batch, :length])
        return fallback.attend(call, update.packing)


def _write(cache: Tensor, places: tuple[Tensor, Tensor], new: Tensor) -> None:
    """The kernel writes behind autograd's back, also into a tensor from inference mode."""
    if is_traced(cache):
        cache.index_put_(places, new)
    else:
        with torch.inference_mode():
            is_shared = cache.untyped_storage().data_ptr() == new.untyped_storage().data_ptr()
            cache.data.index_put_(places, new.clone() if is_shared else new)


def _with(call: FlashCall, **changes: Any) -> FlashCall:
    """`_replace`, which Dynamo cannot trace."""
    return FlashCall(*[changes.get(name, getattr(call, name)) for name in FIELDS])
