"""One call of an operator on its CPU kernel: fetch the arguments, run it, and put back all that it wrote."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpuguard._core.ladder import CannotApply

from . import card_rules, precision, stand_ins
from .mirror import Mirror
from .operators import Arguments, Operator, map_tensors, tensors_in
from .randomness import host_generator
from .transfers import HOST, is_dense, is_expanded, is_plain, store, upload

_LACKS_TYPE = re.compile(r"not implemented for '(Half|BFloat16|ComplexHalf)'")


def run_on_host(operator: Operator, arguments: Arguments) -> Any:
    """The card's memory is written only once the CPU's kernel has succeeded."""
    cards = [tensor for value in arguments.values() for tensor in tensors_in(value) if tensor.is_cuda]
    device = card_rules.device_of(operator, arguments, cards)
    card_rules.check_types(operator, arguments, cards)
    widening = precision.choose(operator, arguments, cards)
    try:
        return _HostCall(operator, arguments, device, widening).run()
    except RuntimeError as error:
        if widening or not _LACKS_TYPE.search(str(error)):
            raise
        if not (widening := precision.choose(operator, arguments, cards, if_need_be=True)):
            raise
    return _HostCall(operator, arguments, device, widening).run()


def copy_by_host(target: Tensor, source: Tensor) -> None:
    """copy_, which may name two devices."""
    shares_storage = torch._C._is_alias_of(target, source)  # type: ignore[attr-defined]
    may_overlap = target.is_cuda and (is_expanded(target) or shares_storage)
    mirror = Mirror([source] if source.is_cuda else [], [target] if may_overlap else [], {})
    values = mirror.host(source)
    if may_overlap or not target.is_cuda:  # torch's own copy_ then makes its checks
        values = mirror.host(target).copy_(values)
    if target.is_cuda:
        store(target, values.expand(target.shape))


@functools.cache
def _host_kernel(operator: Operator) -> Callable[[Arguments], Any]:
    if function := stand_ins.find(operator):
        return functools.partial(operator.call, function)
    if torch._C._dispatch_has_computed_kernel_for_dispatch_key(operator.qualified_name, "CPU") or not (
        operator.has_kernel("CUDA")  # a sparse or nested one, whose CPU kernel has a key of its own
    ):
        return lambda arguments: operator.op._op(**arguments)
    from torch._decomp import decomposition_table

    if operator.op in decomposition_table and torch.Tag.nondeterministic_seeded not in operator.op.tags:
        return functools.partial(operator.call, decomposition_table[operator.op])
    raise CannotApply(f"{operator.qualified_name} has no CPU kernel to borrow")


class _HostCall:
    def __init__(
        self, operator: Operator, arguments: Arguments, device: torch.device, widening: precision.Widening | None
    ) -> None:
        self._operator, self._arguments, self._device, self._widening = operator, arguments, device, widening

    def run(self) -> Any:
        operator, kernel = self._operator, _host_kernel(self._operator)
        host = self._fetch()
        suspects = [pair for name in operator.maybe_written.intersection(host) for pair in self._pairs(name, host)]
        before = [bytes_of(copy) for _, copy in suspects]
        result = kernel(host)
        for name in operator.written.intersection(host):
            for card, copy in self._pairs(name, host):
                self._write_back(card, copy)
        for (card, copy), old in zip(suspects, before, strict=True):
            if not torch.equal(bytes_of(copy), old):
                self._write_back(card, copy)
        if len(operator.returns) > 1:
            return tuple(self._returned(position, value) for position, value in enumerate(result))
        return self._returned(0, result) if operator.returns else None

    def _fetch(self) -> Arguments:
        operator, arguments = self._operator, self._arguments
        read: list[Tensor] = []
        unread: list[Tensor] = []
        for name, value in arguments.items():
            (unread if name in operator.unread else read).extend(each for each in tensors_in(value) if each.is_cuda)
        mirror = Mirror(read, unread, precision.WIDER if self._widening else {})
        host = {name: map_tensors(mirror.host, value) for name, value in arguments.items()}
        for name in operator.tensors_only:
            if isinstance(number := host.get(name), (int, float, complex)):
                host[name] = _as_tensor(number, [mirror.host(tensor) for tensor in (*read, *unread)])
        if "device" in host:
            host["device"] = HOST
        if "generator" in operator.names or stand_ins.draws(operator):
            host["generator"] = host_generator(host.get("generator"), self._device)
        return self._widening.widened(host) if self._widening else host

    def _pairs(self, name: str, host: Arguments) -> list[tuple[Tensor, Tensor]]:
        pairs = zip(tensors_in(self._arguments[name]), tensors_in(host[name]), strict=True)
        return [(card, copy) for card, copy in pairs if card.is_cuda]

    def _write_back(self, card: Tensor, copy: Tensor) -> None:
        if not is_plain(card):
            value = upload(copy, card.device, card.dtype)
            (card if card.is_nested or card.is_quantized else card.resize_as_sparse_(value)).copy_(value)
            return
        if card.shape != copy.shape:  # an out= argument
            card.resize_(copy.shape)
            if is_dense(copy):
                card.as_strided_(copy.shape, copy.stride())
        if self._widening and self._operator.qualified_name == "aten::uniform_" and card.is_floating_point():
            copy = precision.keep_below_bound(copy, self._arguments, card.dtype)
        store(card, copy)

    def _returned(self, position: int, value: Any) -> Any:
        if name := self._operator.returns[position]:
            return self._arguments[name]

        def put_on_card(result: Tensor) -> Tensor:
            dtype = self._widening.result_type(position, result.dtype) if self._widening else result.dtype
            return upload(result, self._device, dtype)

        return map_tensors(put_on_card, value)


def _as_tensor(number: complex, operands: list[Tensor]) -> Tensor:
    """A scalar operand reaches a Python kernel as a number, which only a few operators take back."""
    exact = torch.tensor(number, dtype={float: torch.float64, complex: torch.complex128}.get(type(number)), device=HOST)
    return exact.to(torch.result_type(operands[0], number)) if operands else exact


def bytes_of(tensor: Tensor) -> Tensor:
    """A copy to compare by, since NaN differs from itself."""
    if not is_plain(tensor):
        return torch.empty(0, device=HOST)
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=HOST).copy_(tensor).view(-1).view(torch.uint8)
