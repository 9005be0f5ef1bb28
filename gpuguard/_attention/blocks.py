"""Packed sequences, cut into the blocks that attend to each other. Tensors are `[batch, position, *heads, feature]`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Takes one block's tensors of each side, heads first, and returns tensors laid out like its queries.
Kernel = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]


class Packing(NamedTuple):
    """The tensors that the real kernels read. Programs update them in place, so no Python copy of them is kept."""

    query_starts: Tensor
    key_starts: Tensor | None  # None: each block starts at its first page, or at the start of its row
    key_lengths: Tensor | None  # None: each block ends where the next starts
    pages: Tensor | None
    page_size: int
    query_lengths: Tensor | None = None  # with these, the blocks may leave out queries, which give zeros
    key_rows: Tensor | None = None  # the batch entry that holds each block's keys, as in a cache


class BadLengths(ValueError):
    """The real kernels do not check a packing: they read past the end, or leave rows unwritten."""


class _AlikeBlocks(NamedTuple):
    """Adjacent blocks of one shape, which make a batch."""

    blocks: int
    queries: range
    keys: range  # of all the blocks; with a `row`, of each
    row: int | None


def map_blocks(
    kernel: Kernel, packing: Packing | None, by_query: Sequence[Tensor], by_key: Sequence[Tensor]
) -> list[Tensor]:
    def heads_first(query_side: Sequence[Tensor], key_side: Sequence[Tensor]) -> list[Tensor]:
        results = kernel([t.movedim(1, -2) for t in query_side], [t.movedim(1, -2) for t in key_side])
        return [result.movedim(-2, 1) for result in results]

    if packing is None:
        return heads_first(by_query, by_key)
    batch_and_length = by_query[0].shape[:2]
    by_query = [t.flatten(0, 1) for t in by_query]
    runs, key_batches = _split_keys(packing, _query_spans(packing, len(by_query[0])), by_key)
    spans = [run.queries for run in runs]
    query_sides = zip(*(_as_batches(t, runs, spans) for t in by_query), strict=True)
    results = [heads_first(*sides) for sides in zip(query_sides, zip(*key_batches, strict=True), strict=True)]
    count = len(by_query[0])
    return [_join(pieces, spans, count).unflatten(0, batch_and_length) for pieces in zip(*results, strict=True)]


def _query_spans(packing: Packing, count: int) -> list[range]:
    starts = packing.query_starts.tolist()
    if packing.query_lengths is None:
        spans = [range(*ends) for ends in itertools.pairwise(starts)]
        if (covered := sum(map(len, spans))) != count:
            raise BadLengths(f"The attention bias describes {covered} queries, but there are {count}")
        return spans
    spans = [range(start, start + n) for start, n in zip(starts, packing.query_lengths.tolist(), strict=False)]
    edges = [0, *(edge for span in spans for edge in (span.start, span.stop)), count]
    if edges != sorted(edges):
        raise BadLengths(f"The sequences must follow each other within the {count} queries, but start at {starts}")
    return spans


def _key_spans(packing: Packing, blocks: int, capacity: int) -> list[range]:
    starts = [0] * blocks if packing.key_starts is None else packing.key_starts.tolist()
    if packing.key_lengths is None:
        spans = [range(*ends) for ends in itertools.pairwise(starts)]
    elif packing.pages is not None and len(starts) > blocks:
        # The callers that add a spare start to paged keys also count each length from the first page.
        spans = [range(*ends) for ends in zip(starts, packing.key_lengths.tolist(), strict=False)]
    else:
        spans = [range(start, start + n) for start, n in zip(starts, packing.key_lengths.tolist(), strict=False)]
    needed = max((span.stop for span in spans), default=0)
    if needed > capacity or len(spans) != blocks or any(not 0 <= span.start <= span.stop for span in spans):
        raise BadLengths(
            f"The attention bias or the sequence lengths describe {needed} keys in {len(spans)} sequences, "
            f"but there are {capacity} keys and {blocks} sequences, and no length may be negative"
        )
    return spans


def _split_keys(
    packing: Packing, queries: Sequence[range], tensors: Sequence[Tensor]
) -> tuple[list[_AlikeBlocks], list[list[Tensor]]]:
    """The runs, and each tensor's batch for each run."""
    if packing.key_rows is not None:
        rows, (row_count, capacity) = packing.key_rows.tolist(), tensors[0].shape[:2]
        if not all(0 <= row < row_count for row in rows):
            raise BadLengths(f"The cache has {row_count} entries, but the batch indexes {rows}")
        runs = _runs(queries, _key_spans(packing, len(queries), capacity), rows)
        return runs, [[t.narrow(0, r.row or 0, r.blocks)[:, r.keys.start : r.keys.stop] for r in runs] for t in tensors]
    tensors = [t.flatten(0, 1) for t in tensors]
    if packing.pages is None:
        keys = _key_spans(packing, len(queries), len(tensors[0]))
    else:
        keys = _key_spans(packing, len(queries), packing.pages.shape[1] * packing.page_size)
        tensors, keys = _unpage(tensors, keys, packing.pages, packing.page_size)
    runs = _runs(queries, keys, [None] * len(keys))
    return runs, [_as_batches(t, runs, [run.keys for run in runs]) for t in tensors]


def _unpage(
    tensors: Sequence[Tensor], spans: Sequence[range], pages: Tensor, page_size: int
) -> tuple[list[Tensor], list[range]]:
    """Gather each block's keys from its pages, and lay the blocks end to end."""
    positions = [torch.arange(span.start, span.stop, device=pages.device) for span in spans]
    index = torch.cat(
        [row[at // page_size] * page_size + at % page_size for row, at in zip(pages, positions, strict=False)]
    )
    ends = itertools.pairwise(itertools.accumulate(map(len, spans), initial=0))
    return [tensor.index_select(0, index.to(tensor.device)) for tensor in tensors], [range(*pair) for pair in ends]


def _runs(query_spans: Sequence[range], key_spans: Sequence[range], rows: Sequence[int | None]) -> list[_AlikeBlocks]:
    runs: list[_AlikeBlocks] = []
    for queries, keys, row in zip(query_spans, key_spans, rows, strict=True):
        if runs and _continues(last := runs[-1], queries, keys, row):
            joined = range(last.queries.start, queries.stop), range(last.keys.start, keys.stop)
            runs[-1] = _AlikeBlocks(last.blocks + 1, *joined, last.row)
        else:
            runs.append(_AlikeBlocks(1, queries, keys, row))
    return runs or [_AlikeBlocks(1, range(0), range(0), None)]


def _continues(run: _AlikeBlocks, queries: range, keys: range, row: int | None) -> bool:
    if run.queries.stop != queries.start or len(run.queries) != run.blocks * len(queries):
        return False
    if run.row is not None:
        return row == run.row + run.blocks and (run.keys.start, run.keys.stop) == (keys.start, keys.stop)
    return len(run.keys) == run.blocks * len(keys) and run.keys.stop == keys.start


def _as_batches(tensor: Tensor, runs: Sequence[_AlikeBlocks], spans: Sequence[range]) -> list[Tensor]:
    pieces = zip(_cut(tensor, spans), runs, strict=True)
    return [piece.unflatten(0, (run.blocks, piece.shape[0] // run.blocks)) for piece, run in pieces]


def _cut(tensor: Tensor, spans: Sequence[range]) -> Sequence[Tensor]:
    """One split where the spans allow it: the gradient of each separate slice would be as large as the whole."""
    edges = [0, *(edge for span in spans for edge in (span.start, span.stop)), len(tensor)]
    sizes = [stop - start for start, stop in itertools.pairwise(edges)]
    if min(sizes) < 0:
        return [tensor[span.start : span.stop] for span in spans]
    return tensor.split_with_sizes(sizes)[1::2]


def _join(batches: Sequence[Tensor], spans: Sequence[range], count: int) -> Tensor:
    pieces = [batch.flatten(0, 1) for batch in batches]
    if sum(map(len, spans)) < count:
        gaps = [after.start - span.stop for span, after in itertools.pairwise([range(0), *spans, range(count, 0)])]
        first, *zeros = (pieces[0].new_zeros(gap, *pieces[0].shape[1:]) for gap in gaps)
        pieces = [first, *itertools.chain.from_iterable(zip(pieces, zeros, strict=True))]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
