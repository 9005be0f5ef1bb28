"""Stepping in front of the products that a card lacks. torch's own is always tried first."""

import functools
from types import ModuleType
from typing import Any

from gpuguard._borrowing.state import borrowing
from gpuguard._compat.products import products_in_doubt
from gpuguard._compat.toolkits import Release
from gpuguard._core.containment import contained
from gpuguard._core.dynamo import untraced
from gpuguard._core.patches import Patches

from . import SITE


def patch(torch: ModuleType, patches: Patches) -> None:
    in_place = [True]
    patches.on_undo(in_place.clear)
    if torch.version.cuda:
        torch.cuda._lazy_call(lambda: in_place and _check_gpus(torch, patches))


@untraced
def _check_gpus(torch: ModuleType, patches: Patches) -> None:
    with contained(SITE, "checking the cards' products"):
        capabilities = map(torch.cuda.get_device_capability, range(torch._C._cuda_getDeviceCount()))
        release = Release.parse(torch.__version__)
        names = {name for major, minor in capabilities for name in products_in_doubt(release, major * 10 + minor)}
        if not names or borrowing.fault:
            return
        from gpuguard._core.dispatcher import Kernels

        kernels = Kernels()
        patches.on_undo(kernels.remove)
        for operator in (f"aten::{name}{form}" for name in names for form in ("", ".out")):
            if torch._C._dispatch_has_kernel(operator):
                kernels.register(operator, "BackendSelect", functools.partial(_call, operator))


def _call(*args: Any, **kwargs: Any) -> Any:
    from .products import call  # most jobs never get here

    return call(*args, **kwargs)
