"""One attention call, in the terms that every guard translates its library's arguments to."""

from typing import NamedTuple

from torch import Tensor

from .band import EVERYTHING, Band
from .blocks import Packing


class Problem(NamedTuple):
    """Tensors are `[batch, position, *heads, feature]`. With one dimension of heads, the keys may have fewer."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    dropout: float = 0.0
    bias: Tensor | None = None  # `[batch, *heads, query, key]`
    band: Band = EVERYTHING  # within each block
    packing: Packing | None = None
    may_fuse: bool = True
    softcap: float = 0.0  # scores become `softcap * tanh(score / softcap)`
    slopes: Tensor | None = None  # ALiBi's, `[batch, position, *heads, 1]`; they get no gradient
    slopes_from_first_key: bool = False  # causal ALiBi as `slope * key`, which changes only the log-sum-exp
