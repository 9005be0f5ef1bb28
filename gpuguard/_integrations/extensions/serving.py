"""One call of an extension's operator on a card that the extension has no code for."""

from typing import Any

import torch
from torch import Tensor

from gpuguard._borrowing.host_call import bytes_of, run_on_host
from gpuguard._borrowing.loan import as_native_kernel
from gpuguard._borrowing.operators import Arguments, Operator, find_operator, map_tensors, tensors_in
from gpuguard._core import policy
from gpuguard._core.dispatcher import backend_of, kernel_after_backend_select, no_kernel
from gpuguard._core.ladder import CannotApply, Detour

from . import SITE
from .library import EXPLICIT, IMPLICIT, Extension

_BY_OWN = "fell back to the operator's own version for any device"
_BY_CPU = "its operators run on their CPU kernels, with copies; the tensors stay on the card"


def call(extension: Extension, name: str, own_key: str, has_cpu_code: bool, /, *args: Any, **kwargs: Any) -> Any:
    operator = find_operator(name)
    arguments = operator.bind(args, kwargs)
    tensors = [tensor for value in arguments.values() for tensor in tensors_in(value)]
    cards = [tensor.device for tensor in tensors if tensor.is_cuda and policy.is_guarded(SITE)]
    fault = next(filter(None, map(extension.fault_on, cards)), None)
    if cards and not fault and policy.is_forced(SITE) and operator.has_kernel("CPU"):
        fault = extension.rehearsal
    if fault is None or operator.gives_views:
        return _unguarded(operator, own_key, arguments, tensors)
    if general := own_key == "CUDA" and next(filter(operator.has_kernel, (EXPLICIT, IMPLICIT)), None):
        return fault.work_around(Detour("fallback", _BY_OWN, lambda: operator.call_kernel(general, arguments)))

    def on_the_cpu() -> Any:
        if torch._C._cuda_isCurrentStreamCapturing():
            raise CannotApply("a CUDA graph cannot record work that is done on the CPU")
        if operator.has_kernel("CPU"):
            return as_native_kernel(run_on_host, operator, arguments)
        if own_key == "CUDA" or not has_cpu_code:
            raise CannotApply(f"{name} has no CPU kernel to borrow")
        return _by_its_one_function(operator, arguments, cards[0])

    return fault.work_around(Detour("fallback", _BY_CPU, on_the_cpu))


def _unguarded(operator: Operator, own_key: str, arguments: Arguments, tensors: list[Tensor]) -> Any:
    if own_key == IMPLICIT or not tensors:
        return operator.call_kernel(own_key, arguments)
    if own_key == "CPU":  # ours is the kernel for any other device
        raise no_kernel(operator.qualified_name, backend_of(tensors).name)
    return kernel_after_backend_select(operator.op, tensors)(**arguments)


def _by_its_one_function(operator: Operator, arguments: Arguments, device: torch.device) -> Any:
    """It serves all devices, often with its autograd inside. So the copies are ones that autograd follows."""
    cards = {id(each): each for value in arguments.values() for each in tensors_in(value) if each.is_cuda}
    hosts = {key: card.cpu() for key, card in cards.items()}
    before = {key: bytes_of(host.detach()) for key, host in hosts.items()}
    on_host = {name: map_tensors(lambda each: hosts.get(id(each), each), value) for name, value in arguments.items()}
    try:
        result = operator.call(operator.op, on_host)
        torch.zeros(1, device=device)  # it reports a launch that has failed unchecked
    except RuntimeError as error:
        if "cuda" not in str(error).partition("\n")[0].lower():
            raise
        raise CannotApply(f"{operator.qualified_name} has no code for the CPU") from error
    for key, host in hosts.items():
        if not torch.equal(bytes_of(host.detach()), before[key]):
            cards[key].copy_(host)
    given = {id(host): cards[key] for key, host in hosts.items()}
    returned = map_tensors(lambda each: given[id(each)] if id(each) in given else each.to(device), result)
    return tuple(returned) if isinstance(result, tuple) else returned
