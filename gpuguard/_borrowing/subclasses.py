"""A native kernel sees nothing of a tensor's Python class. Quantised weights override `shape`, `to` and the like."""

from typing import Any

import torch
from torch import Tensor

from .operators import Arguments, map_tensors

_PLAIN = (Tensor, torch.nn.Parameter)


class PlainArguments:
    """A call's arguments, with a plain alias in the place of each tensor of a subclass."""

    def __init__(self, arguments: Arguments) -> None:
        self._originals: dict[int, tuple[Tensor, Tensor]] = {}
        self.arguments = {name: map_tensors(self._plain, value) for name, value in arguments.items()}

    def _plain(self, tensor: Tensor) -> Tensor:
        if type(tensor) in _PLAIN:
            return tensor
        alias = Tensor.detach(tensor)
        self._originals[id(alias)] = alias, tensor
        return alias

    def restored(self, result: Any) -> Any:
        if not self._originals:
            return result
        for alias, original in self._originals.values():
            if alias.layout is torch.strided and not alias.is_nested and alias.shape != Tensor.size(original):
                Tensor.set_(original, alias)  # type: ignore[call-overload]  # an out= argument was resized
        restored = map_tensors(lambda tensor: self._originals.get(id(tensor), (tensor, tensor))[1], result)
        return tuple(restored) if isinstance(result, tuple) else restored
