"""What the compile guard must know of Inductor's CUDA graphs."""

import copy
import sys
from typing import Any

import torch

from gpuguard._borrowing.state import borrowing
from gpuguard._core.record import Diagnosis


def why_unusable(backend: Any, devices: frozenset[str]) -> Diagnosis | None:
    from torch._inductor import config

    is_on_gpu = any(device.startswith("cuda") for device in devices)
    if not (is_on_gpu and backend.config.get("triton.cudagraphs", config.triton.cudagraphs)):
        return None
    if borrowing.fault:  # a graph cannot record what the CPU does
        return borrowing.fault.diagnosis
    # Inductor's trees of graphs checkpoint the allocator's memory pools, which only torch's own allocator can do.
    has_trees = backend.config.get("triton.cudagraph_trees", config.triton.cudagraph_trees)
    if not (has_trees and torch.cuda.get_allocator_backend() == "cudaMallocAsync"):
        return None
    from gpuguard._diagnosis.catalogue import describe
    from gpuguard._diagnosis.narrowing import with_exact_fix

    return with_exact_fix(describe("cudagraphs-allocator-conflict", torch=torch.__version__))


def turned_off(backend: Any) -> Any:
    plain = copy.copy(backend)
    plain.config = {**backend.config, "triton.cudagraphs": False}
    return plain


def mark_running_backward(forward_device: Any) -> None:
    """Inductor does this for a backward pass that it does not capture, or the forward one would never be replayed."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    index = getattr(forward_device, "value", None)
    if trees and index is not None and (manager := trees.get_manager(index, create_if_none_exists=False)):
        manager.set_to_running_backward()
