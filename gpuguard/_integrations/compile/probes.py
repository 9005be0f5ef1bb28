"""The doctor's probe of torch.compile."""

import torch
from torch import Tensor

from gpuguard._diagnosis.checks.probe_values import compare, row_energy


def compiled_step(device: str) -> None:
    def loss(batch: Tensor, weight: Tensor) -> Tensor:
        return row_energy(torch.tanh(batch @ weight / 8))

    compare(torch.compile(loss), loss, [(16, 64), (64, 32)], device)
