"""The doctor's probes of Triton. A vector addition would also work on one that aborts on a reduction."""

import torch
from torch import Tensor

from gpuguard._diagnosis.checks.probe_values import compare, row_energy


def triton_reduction(device: str) -> None:
    from .probe_kernels import sum_of_squares

    def launch(rows: Tensor) -> Tensor:
        energy = rows.new_full((len(rows),), torch.nan)
        sum_of_squares[(len(rows),)](rows, energy, rows.shape[1])
        return energy

    compare(launch, row_energy, [(8, 256)], device, with_gradients=False)


def triton_dot(device: str) -> None:
    from .probe_kernels import square_product

    def launch(left: Tensor, right: Tensor) -> Tensor:
        product = torch.full_like(left, torch.nan, dtype=torch.float32)
        square_product[(1,)](left, right, product, len(left))
        return product

    compare(launch, torch.matmul, [(32, 32)] * 2, device, torch.float16, with_gradients=False)
