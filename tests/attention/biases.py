"""Random instances of xformers' bias classes, each with the mask that its documentation describes."""

import itertools
from typing import NamedTuple

import torch
from hypothesis import strategies as st
from xformers.ops.fmha import attn_bias

PAGE = 4


class Example(NamedTuple):
    bias: object
    visible: torch.Tensor  # [query, key]


def sees(name, ahead, window, right):
    """Whether a query sees the key that is so far ahead of it."""
    if "Local" in name and not ("Causal" in name or "Triangular" in name):
        return -window <= ahead <= right
    if "Local" in name:
        return -window < ahead <= 0
    return ahead <= 0 or not ("Causal" in name or "Triangular" in name)


def visibility(name, query_lengths, key_places, key_count, window, right):
    visible = torch.zeros(sum(query_lengths), key_count, dtype=torch.bool)
    rows = itertools.count()
    for queries, places in zip(query_lengths, key_places, strict=True):
        shift = len(places) - queries if "BottomRight" in name or "Keys" in name else 0
        for query, row in zip(range(queries), rows, strict=False):
            for key, place in enumerate(places):
                visible[row, place] = sees(name, key - query - shift, window, right)
    return visible


@st.composite
def examples(draw, name):
    kind = getattr(attn_bias, name)
    window, right = draw(st.integers(1, 6)), draw(st.integers(0, 3))
    count = draw(st.integers(1, 4)) if "Block" in name else 1
    lengths = st.lists(st.sampled_from([1, 3, 3, 7, 12]), min_size=count, max_size=count)
    queries = draw(lengths)
    keys = draw(st.just(queries) | lengths)
    if "Block" in name and ("BottomRight" in name or "Local" in name):  # their constructors insist
        keys = list(map(max, queries, keys))
    starts = [0, *itertools.accumulate(keys)]

    if "Paged" in name:
        pages = torch.tensor(draw(st.permutations(range(4 * count))), dtype=torch.int32).view(count, 4)
        skipped = [draw(st.integers(0, 4)) if "Gappy" in name else 0 for _ in keys]
        slots = (pages[:, :, None] * PAGE + torch.arange(PAGE)).flatten(1).tolist()
        places = [row[first : first + length] for row, first, length in zip(slots, skipped, keys, strict=True)]
        bias = paged(kind, queries, skipped, keys, pages, window)
        return Example(bias, visibility(name, queries, places, 4 * count * PAGE, window, right))
    if "Gappy" in name:  # blocks may overlap, and come in any order
        starts = [*(draw(st.integers(0, 20)) for _ in keys), 32]
        if "Local" in name:
            bias = kind.from_seqlens_local_gappy(queries, starts, keys, window, right, torch.device("cpu"))
        else:
            bias = kind.from_seqlens(queries, starts, keys)
    elif "Padded" in name:
        padding = max(keys) + draw(st.integers(0, 3))
        starts = [block * padding for block in range(count + 1)]
        if "Local" not in name:
            bias = kind.from_seqlens(queries, padding, keys)
        else:
            bias = kind.from_seqlens_local(queries, padding, keys, *([window] if "Causal" in name else [window, right]))
    elif "Block" in name:
        bias = packed(name, attn_bias.BlockDiagonalMask.from_seqlens(queries, keys), window)
    else:
        bias = kind(*([] if "Local" not in name else [window] if "Triangular" in name else [window, right]))
    assert type(bias) is kind
    places = [range(start, start + length) for start, length in zip(starts, keys, strict=False)]
    return Example(bias, visibility(name, queries, places, starts[-1], window, right))


def packed(name, blocks, window):
    suffix = "_from_bottomright" if "BottomRight" in name else ""
    if "Local" in name:
        return getattr(blocks, f"make_local_attention{suffix}")(window)
    return getattr(blocks, f"make_causal{suffix}")() if "Causal" in name else blocks


def paged(kind, queries, skipped, keys, pages, window):
    if "Local" in kind.__name__:
        return kind.from_seqlens_local(queries, keys, pages, PAGE, window)
    if "Gappy" not in kind.__name__:
        return kind.from_seqlens(queries, keys, pages, PAGE)
    padding = pages.shape[1] * PAGE
    starts = [block * padding + first for block, first in enumerate([*skipped, 0])]
    unpaged = attn_bias.BlockDiagonalGappyKeysMask.from_seqlens(queries, starts, keys)
    return unpaged.make_paged(pages, PAGE, padding, kind)
