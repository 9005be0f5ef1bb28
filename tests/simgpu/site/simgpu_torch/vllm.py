"""The two kernels of its own that vLLM's default, compiled model launches: its cache's writer and its attention."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch._ops import OpOverload

from . import attention, graphs
from .ops import Arguments, alias, as_captured, bind


def write_to_cache(arguments: Arguments, results: None) -> None:
    if arguments["kv_cache_dtype"] != "auto":
        raise NotImplementedError("simgpu cannot compute a quantised cache")
    slots = alias(arguments["slot_mapping"])
    tokens = (slots >= 0).nonzero()[:, 0]  # the others are padding
    for name in ("key", "value"):
        cache = alias(arguments[f"{name}_cache"])
        cache[slots[tokens] // cache.shape[1], slots[tokens] % cache.shape[1]] = alias(arguments[name])[tokens]


def attend(arguments: Arguments, results: list[torch.Tensor]) -> None:
    if arguments["softcap"] or arguments["p_dropout"]:
        raise NotImplementedError("simgpu cannot compute vLLM's attention with softcap or dropout")
    operands = {"query": arguments["q"], "key": arguments["k"], "value": arguments["v"]}
    attention.fill_forward(arguments | operands, tuple(results), cudnn=False)


FILLERS = {"_C_cache_ops::reshape_and_cache_flash": write_to_cache, "_vllm_fa2_C::varlen_fwd": attend}


def run_then_compute(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    arguments, fill = bind(op, args, kwargs), FILLERS[op.name()]
    results = op._op_dk(torch._C.DispatchKey.CUDA, **arguments)
    if graphs.is_capturing():
        graphs.record(functools.partial(fill, as_captured(arguments), as_captured(results)))
    else:
        fill(arguments, results)
    return results
