"""The executor on CUDA tensors, for which it has code of its own that must never wait for the device."""

import importlib
import warnings

import pytest
import torch
import triton
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.survey.cases import check
from gpuguard import eager
from tests.executor import generator

SOME_OF_FLA = (
    "chunk_gated_delta_rule",
    "chunk_simple_gla",
    "fused_recurrent_hgrn",
    "parallel_forgetting_attn",
    "parallel_nsa",
)


class NoWaiting(TorchDispatchMode):
    """Fails an op that brings the card's data to the host, or whose result has a size that depends on it."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if any(torch.is_tensor(x) and x.is_cuda for x in tree_leaves(args)):
            assert all(x is None or (torch.is_tensor(x) and x.is_cuda) for x in tree_leaves(result)), func
            is_indexing = func.overloadpacket is torch.ops.aten.index and args[1][-1].dtype is not torch.bool
            assert is_indexing or torch.Tag.dynamic_output_shape not in func.tags, func
        return result


@triton.jit
def route(table, indices, target, counts, places):
    row, column = tl.program_id(0), tl.arange(0, 8)
    index = tl.load(indices + row)
    is_used = index >= 0
    values = tl.load(table + index * 6 + column, is_used & (column < 6), 0)
    if index % 2 == 0:
        values = -values
    tl.store(target + index * 6 + column, values - tl.max(values, 0), is_used & (column < 6))
    tl.atomic_add(counts + 5, 1, is_used)
    tl.store(places + row, tl.atomic_add(counts + index, 1, is_used), is_used)


def nothing_waits_for_the_card():
    table = torch.rand(5, 6)
    signed = table * torch.tensor([-1, 1, -1, 1, -1])[:, None]
    rows = signed - signed.amax(1, keepdim=True).relu()
    for indices in ([3, -1, 0, 3], [-1] * 4, [-1, 4, 4, 4]):  # traced once, then replayed
        tensors = (table, torch.tensor(indices), torch.ones(5, 6), torch.zeros(6).int(), torch.zeros(4).int())
        *_, target, counts, places = arguments = [x.cuda() for x in tensors]
        with NoWaiting():
            eager(route)[(4,)](*arguments)
        found = [indices.count(index) for index in range(5)]
        assert counts.tolist() == [*found, sum(found)]
        assert places.tolist() == [indices[:row].count(index) * (index >= 0) for row, index in enumerate(indices)]
        torch.testing.assert_close(target.cpu(), rows.where(torch.tensor(found)[:, None] > 0, 1))
    with pytest.raises(AssertionError), NoWaiting():
        target.sum().item()


def generated_kernels_match_numpy():
    for seed in range(300, 310):
        generator.check(seed, "cuda")


def a_cpu_tensor_among_the_cards_is_the_users_mistake():
    indices = torch.zeros(1, dtype=torch.int32, device="cuda")
    with pytest.raises(ValueError, match=r"table cannot be accessed from Triton \(cpu tensor\?\)"):
        eager(route)[(1,)](torch.zeros(6), indices, torch.zeros(6).cuda(), indices, indices)


def _survey(library, names=("",)):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = importlib.import_module(f"benchmarks.survey.{library}").CASES
        chosen = [case for case in cases if case.target.endswith(names) and not case.flaw]
        assert len(chosen) >= len(names)
        for case in chosen:
            check(case)


def liger():
    _survey("liger")


def unsloth():
    _survey("unsloth")


def fla_layers():
    _survey("fla_layers")


def fla_attention():
    _survey("fla_attention", SOME_OF_FLA)
