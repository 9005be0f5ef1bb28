"""What `triton.ops.matmul_perf_model` offered: the two functions that thin out a matmul's autotuning candidates.

The autotuner times the candidates that remain, so a rough estimate costs speed at worst.
"""

import math
from typing import Any

import torch

_PRODUCTS_PER_BYTE = 32  # about what a card's tensor cores multiply while one byte is loaded


def early_config_prune(configs: list[Any], named_args: dict[str, Any], **_: Any) -> list[Any]:
    """Drop the candidates that overflow shared memory, and those that would sum through atomics that the type lacks."""
    a = named_args["A"]
    if a.dtype not in (torch.float16, torch.float32):
        configs = [config for config in configs if config.kwargs["SPLIT_K"] == 1]
    room = getattr(_properties(a), "shared_memory_per_block_optin", 64 << 10)

    def shared_memory(config: Any) -> int:
        tile = config.kwargs
        return int((tile["BLOCK_M"] + tile["BLOCK_N"]) * tile["BLOCK_K"] * config.num_stages * a.element_size())

    return [config for config in configs if shared_memory(config) <= room] or configs


def estimate_matmul_time(
    A: torch.Tensor, M: int, N: int, K: int, BLOCK_M: int, BLOCK_N: int, BLOCK_K: int, SPLIT_K: int, **_: Any
) -> float:
    """In no unit: the waves of tiles, times what one tile multiplies or loads, whichever takes longer."""
    tiles = math.ceil(M / BLOCK_M) * math.ceil(N / BLOCK_N) * SPLIT_K
    waves = math.ceil(tiles / getattr(_properties(A), "multi_processor_count", 1))
    depth = math.ceil(K / (BLOCK_K * SPLIT_K)) * BLOCK_K
    return float(waves * depth * max(BLOCK_M * BLOCK_N, (BLOCK_M + BLOCK_N) * A.element_size() * _PRODUCTS_PER_BYTE))


def _properties(tensor: torch.Tensor) -> object:
    return torch.cuda.get_device_properties(tensor.device) if tensor.device.type == "cuda" else None
