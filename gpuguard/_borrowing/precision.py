"""Half precision as a card computes it: in float32, rounded once at the end.

The CPU's own half-precision kernels round at each step, so sums stall, coordinates overflow and noise loses its tails.
"""

import re
from typing import NamedTuple

import torch
from torch import Tensor

from .operators import Arguments, Operator

WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}
# Not `dtype.to_real()`: in torch 2.1 each call drops a reference to the type, until Python frees it and crashes.
_REAL = {torch.complex32: torch.float16, torch.complex64: torch.float32, torch.complex128: torch.float64}

# These move bits, round a scalar to the tensor's type before they compare, or depend on that type's limits.
_KEEPS_TYPE = re.compile(
    r"(copy|cat|_chunk_cat|split_with_sizes_copy|flip|roll|tril|triu|where|index|index_select|index_copy|index_fill"
    r"|gather|scatter|take|masked_(fill|scatter|select)|complex|nextafter|nan_to_num|random|randperm"
    r"|eq|ne|lt|le|gt|ge|isin|bucketize|searchsorted|(threshold|hardshrink)(_backward)?)_?"
)
# Neither the card nor the CPU has these in half precision, so the CPU's refusal is the right answer.
_LACKS_HALF = re.compile(
    r"_?linalg_(?!vector_norm|cross|matrix_exp|_powsum).*|_?cholesky.*|geqrf|ormqr|triangular_solve|lu_unpack|polar"
    r"|_[cp]dist_.*|_ctc_loss.*|special_(zeta|ndtri|log_ndtr|erfcx|airy_ai|.*bessel.*|.*polynomial.*)"
)
# These take float32 tensors beside half-precision ones. For the others, the CPU's kernel promotes or refuses.
_MIXES_TYPES = re.compile(r".*batch_norm.*|.*_norm(_interface)?_backward|.*flash_attention.*|_amp_.*|_fused_.*")
# All their results but the first are statistics, which a card keeps in float32.
_GIVES_STATISTICS = re.compile(
    r"(?!.*backward)(.*batch_norm.*|native_layer_norm|_fused_rms_norm|_weight_norm_interface|.*flash_attention.*)"
)
_TYPE_ARGUMENTS = ("dtype", "out_dtype", "input_dtype")


class Widening(NamedTuple):
    """How one call is widened."""

    operator: Operator
    arguments: Arguments
    half: torch.dtype

    def widened(self, host: Arguments) -> Arguments:
        """The arguments that name types. `Mirror` has widened the tensors."""
        changes: Arguments = {name: WIDER.get(host[name], host[name]) for name in _TYPE_ARGUMENTS if name in host}
        return host | changes | ({"half_to_float": False} if "half_to_float" in host else {})

    def result_type(self, position: int, wide: torch.dtype) -> torch.dtype:
        asked = [dtype for name in _TYPE_ARGUMENTS if (dtype := self.arguments.get(name))]
        if wide is torch.complex64 and self.half is not torch.bfloat16:
            return asked[0] if asked else torch.complex32
        if wide is not torch.float32 or self.arguments.get("half_to_float"):
            return wide
        if position and self.operator.is_among(_GIVES_STATISTICS):
            return wide
        weight = self.arguments.get("weight")
        if position and isinstance(weight, Tensor) and self.operator.is_among(_MIXES_TYPES):
            return weight.dtype
        return asked[0] if asked else _REAL.get(self.half, self.half)


def choose(
    operator: Operator, arguments: Arguments, cards: list[Tensor], *, if_need_be: bool = False
) -> Widening | None:
    """None: the call runs in the types that it has. `if_need_be` is for a call that the CPU could not run so."""
    types = {tensor.dtype for tensor in cards}
    named = map(arguments.get, _TYPE_ARGUMENTS)
    half = next((dtype for dtype in (*(tensor.dtype for tensor in cards), *named) if dtype in WIDER), None)
    if half is None or operator.is_among(_LACKS_HALF):
        return None
    precisions = {_REAL.get(dtype, dtype) for dtype in types if dtype.is_floating_point or dtype.is_complex}
    is_mixed = len(precisions) > 1 and not (cards[0].dtype is half and operator.is_among(_MIXES_TYPES))
    if not if_need_be and (is_mixed or operator.is_among(_KEEPS_TYPE)):
        return None
    return Widening(operator, arguments, half)


def keep_below_bound(values: Tensor, arguments: Arguments, dtype: torch.dtype) -> Tensor:
    """A uniform draw that rounds up to its upper bound becomes the lower one, as on a card."""
    rounded = values.to(dtype)
    return rounded.masked_fill_(rounded == arguments.get("to", 1), arguments.get("from", 0))
