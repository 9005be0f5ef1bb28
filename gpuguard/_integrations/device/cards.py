"""Letting one of torch's own kernels show that a card is unusable. A prediction alone changes nothing."""

from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from gpuguard._borrowing.state import borrowing
from gpuguard._core import ladder, policy
from gpuguard._core.dispatcher import Kernels
from gpuguard._core.errors import detached
from gpuguard._core.ladder import Fault
from gpuguard._core.patches import Patches
from gpuguard._diagnosis import messages
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._diagnosis.checks.torch_cuda import check_torch, confirmed_without_code
from gpuguard._machine.gpus import Gpu

from . import borrowed

WHERE = "torch.cuda"
_PLACEMENTS = (
    torch.ops.aten._to_copy.default,
    torch.ops.aten.empty.memory_format,
    torch.ops.aten.empty_strided.default,
)


def decide(patches: Patches) -> None:
    if borrowing.fault:
        return
    with torch._C.DisableTorchFunction(), _disable_current_modes():  # the job's modes must not see the trials
        if "device" in policy.settings.forced:
            borrowed.begin(ladder.forced_fault("device", WHERE), None, patches)
        else:
            _try_the_gpus(patches)


def _try_the_gpus(patches: Patches) -> None:
    # CUDA may number the cards in another order than NVML.
    properties = map(torch.cuda.get_device_properties, range(torch._C._cuda_getDeviceCount()))
    gpus = [Gpu(index, found.name, found.major * 10 + found.minor) for index, found in enumerate(properties)]
    machine = MachineInfo(gpus=tuple(gpus))
    errors = {gpu.index: error for gpu in gpus if machine.mismatch_codes(gpu) and (error := _failure_on(gpu.index))}
    failing = [gpu for gpu in gpus if messages.NO_CODE_FOR_GPU.is_in(errors.get(gpu.index))]
    if not failing:
        return
    fault = Fault(check_torch(confirmed_without_code(machine, failing))[-1], "device", WHERE)
    if failing == gpus:
        borrowed.begin(fault, errors[0], patches)
        return
    fault.warn("left the cards and their numbers as they are")
    if not policy.allows("fallback"):
        _refuse_placement(fault, {gpu.index for gpu in failing}, patches)


def _failure_on(index: int) -> BaseException | None:
    try:
        # Not `torch.ones`: once that has started CUDA, other threads no longer wait for the decision.
        torch.ops.aten.ones.default([1], device=torch.device("cuda", index)).add_(1).item()
    except Exception as error:
        return detached(error)
    return None


def _refuse_placement(fault: Fault, failing: set[int], patches: Patches) -> None:
    """Until the job has picked a card that works. Every call passes this key, which factories leave free."""
    kernels, key = Kernels(), torch._C.DispatchKey.ADInplaceOrView
    patches.on_undo(kernels.remove)

    def watch(operator: Any) -> None:
        def place(*args: Any, **kwargs: Any) -> Any:
            device = kwargs.get("device")
            if device is not None and device.type == "cuda":
                index = torch.cuda.current_device() if device.index is None else device.index
                if index in failing and policy.is_guarded("device") and not policy.allows("fallback"):
                    raise fault.refusal("another card works, but the cards are never renumbered")
                for each in _PLACEMENTS:
                    kernels.retire(each.name(), key.name)
            with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)), torch._C.DisableTorchFunction():
                return operator(*args, **kwargs)

        kernels.register(operator.name(), key.name, place)

    for operator in _PLACEMENTS:
        watch(operator)
