"""torch's start of CUDA, at which the cards are checked, and its failure to start.

On a healthy machine the only patch is on a function that torch calls once.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from gpuguard._compat.builds import mismatch_codes
from gpuguard._compat.toolkits import Release
from gpuguard._core import policy
from gpuguard._core.containment import contained
from gpuguard._core.dynamo import untraced
from gpuguard._core.patches import ModuleOf, Patches
from gpuguard._machine.gpus import read_driver
from gpuguard._machine.suspects import has_suspect_gpu
from gpuguard._machine.torch_build import imported_build

_checks: list[Callable[[], None]] = []  # holds this guard's check of the cards while the guard is in place


def patch(torch: ModuleType, patches: Patches) -> None:
    build = imported_build(torch)
    if build.other_gpu:
        return

    def keeps_cuda_from_starting(arch: int, driver: Release | None) -> bool:
        return bool(set(mismatch_codes(build.cuda, build.targets, arch, driver)) - {"torch-lacks-gpu-arch"})

    if build.cuda:
        patches.wrap(torch._C, "_cuda_init", _explaining_failure)
        check = functools.partial(_check_gpus, torch, patches)
        _checks[:] = [check]
        patches.on_undo(_checks.clear)
        torch.cuda._lazy_call(lambda: check in _checks and check())
        if has_suspect_gpu(lambda arch, driver: bool(mismatch_codes(build.cuda, build.targets, arch, driver))):
            patches.wrap(ModuleOf(torch.backends.cudnn.version), "_init", _doing_without_cudnn)
    else:
        patches.wrap(torch.cuda, "_lazy_init", _explaining_failure)  # in a CPU build it always fails
    if has_suspect_gpu(keeps_cuda_from_starting):
        _watch_without_cuda(torch, patches, is_cpu_build=not build.cuda)


def on_forced() -> None:
    """Call this when the site becomes forced after torch was imported."""
    import torch

    if _checks and torch.cuda.is_initialized():
        _checks[0]()


@untraced
def _check_gpus(torch: ModuleType, patches: Patches) -> None:
    """Other threads wait for torch's start of CUDA, so none of them meets a kernel that is yet to be replaced."""
    with contained("device", "trying the cards"):
        build, driver = imported_build(torch), read_driver().driver
        capabilities = map(torch.cuda.get_device_capability, range(torch._C._cuda_getDeviceCount()))
        arches = {major * 10 + minor for major, minor in capabilities}
        drivers_cuda = driver.cuda if driver else None
        is_in_doubt = any(mismatch_codes(build.cuda, build.targets, arch, drivers_cuda) for arch in arches)
        if is_in_doubt or "device" in policy.settings.forced:
            from . import cards

            cards.decide(patches)


def _watch_without_cuda(torch: ModuleType, patches: Patches, *, is_cpu_build: bool) -> None:
    """The machine has a card. These are the other ways in which a job asks for it, or insists."""
    if is_cpu_build:
        patches.wrap(torch.cuda, "_is_compiled", _mentioning_absence)
        for name in ("set_device", "_exchange_device"):
            patches.wrap(torch.cuda, name, _explaining_failure)
    else:
        patches.wrap(torch._C, "_cuda_getDeviceCount", _mentioning_absence)
    validate = "_validate_device" if hasattr(torch.serialization, "_validate_device") else "validate_cuda_device"
    patches.wrap(torch.serialization, validate, _explaining_failure)


def _doing_without_cudnn(start: Callable[..., Any]) -> Callable[..., Any]:
    """torch refuses once to start a cuDNN that has dropped the card. Borrowed kernels try cuDNN before they use it."""

    @functools.wraps(start)
    def starting(*args: Any, **kwargs: Any) -> Any:
        try:
            return start(*args, **kwargs)
        except RuntimeError as error:
            from gpuguard._borrowing.state import borrowing
            from gpuguard._diagnosis import messages

            if not (borrowing.fault and policy.allows("fallback") and messages.CUDNN_LACKS_GPU.is_in(error)):
                raise
        return start(*args, **kwargs)

    return starting


def _mentioning_absence(ask: Callable[..., Any]) -> Callable[..., Any]:
    @untraced
    @functools.wraps(ask)
    def asking(*args: Any, **kwargs: Any) -> Any:
        answer = ask(*args, **kwargs)
        if not answer and policy.is_guarded("device"):
            from . import no_cuda

            no_cuda.mention()
        return answer

    return asking


def _explaining_failure(reach_for_card: Callable[..., Any]) -> Callable[..., Any]:
    @untraced
    @functools.wraps(reach_for_card)
    def reaching(*args: Any, **kwargs: Any) -> Any:
        try:
            return reach_for_card(*args, **kwargs)
        except (RuntimeError, AssertionError, AttributeError) as error:
            if policy.is_guarded("device"):
                from . import no_cuda

                no_cuda.explain(error)
            raise

    return reaching
