"""Host versions of the operators that torch calls for CUDA tensors alone, or whose CPU kernel would not do."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import optimizers, recurrent
from .operators import Operator

aten = torch.ops.aten


def find(operator: Operator) -> Callable[..., Any] | None:
    if not operator.is_torchs:
        return None
    if operator.overload == "dtype" and "out_dtype" in operator.names:
        return functools.partial(_product_in_type, operator)
    if function := _IN_PLACE_OF_THE_CPUS.get(f"{operator.name}.{operator.overload}".rstrip(".")):
        return function
    return None if operator.has_kernel("CPU") else _WHERE_THE_CPU_HAS_NONE.get(operator.name)


def draws(operator: Operator) -> bool:
    """Whether the stand-in takes a generator that the operator's schema does not name."""
    return operator.qualified_name == "aten::native_dropout"


def _dropout(
    values: Tensor, chance: float, is_training: bool | None, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """The CPU's kernel would draw from the host's generator."""
    if is_training is False:
        return values.clone(), torch.ones_like(values, dtype=torch.bool)
    kept = torch.empty_like(values, dtype=torch.bool).bernoulli_(1 - chance, generator=generator)
    scaled = aten.native_dropout_backward(values, kept, 0.0 if chance == 1 else 1 / (1 - chance))
    return scaled, kept


def _histogram(values: Tensor, *args: Any) -> Tensor:
    """A card also takes integers, which mixtures of experts rely on."""
    return torch.histc(values if values.is_floating_point() else values.double(), *args).to(values.dtype)


def _product_in_type(operator: Operator, *args: Any, **kwargs: Any) -> Tensor:
    *factors, dtype = args
    product: Tensor = operator.op.overloadpacket.default(*(factor.to(dtype) for factor in factors), **kwargs)
    return product


_CUDNN_SAMPLING = (0, 0, True)  # bilinear, padded with zeros, with aligned corners

_IN_PLACE_OF_THE_CPUS: dict[str, Callable[..., Any]] = {"native_dropout": _dropout, "histc": _histogram}
_WHERE_THE_CPU_HAS_NONE: dict[str, Callable[..., Any]] = {
    "cudnn_grid_sampler": lambda image, grid: aten.grid_sampler_2d(image, grid, *_CUDNN_SAMPLING),
    "cudnn_grid_sampler_backward": lambda image, grid, slope: aten.grid_sampler_2d_backward(
        slope, image, grid, *_CUDNN_SAMPLING, (True, True)
    ),
    "_thnn_fused_lstm_cell": recurrent.lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": recurrent.lstm_cell_backward,
    "_thnn_fused_gru_cell": recurrent.gru_cell,
    "_thnn_fused_gru_cell_backward": recurrent.gru_cell_backward,
    "_amp_foreach_non_finite_check_and_unscale_": optimizers.unscale,
    "_amp_update_scale_": optimizers.update_scale,
    "_fused_adam_": functools.partial(optimizers.adam, is_decoupled=False),
    "_fused_adamw_": functools.partial(optimizers.adam, is_decoupled=True),
}
