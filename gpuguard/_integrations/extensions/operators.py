"""Finding the operators that an extension has registered with torch, and stepping in front of them."""

import functools
import mmap
import re
from collections.abc import Iterator
from typing import Any

import torch

from gpuguard._core.dispatcher import Kernels, split_name
from gpuguard._core.patches import Patches
from gpuguard._machine.native_code import says_it_lacks_cuda

from .library import EXPLICIT, IMPLICIT, Extension

_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
_runs_on = torch._C._dispatch_has_computed_kernel_for_dispatch_key


def serve_operators(extension: Extension, patches: Patches) -> None:
    kernels = Kernels()
    patches.on_undo(kernels.remove)
    with extension.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
        for operator, own_key in _registered_by(image, extension):
            # A function for all devices that has no CPU code would launch its kernel on the host's memory.
            has_cpu_code = own_key in ("CPU", "CUDA") or not extension.targets or _has_cpu_code(image, operator)
            for key in _keys_in_front_of(own_key):
                kernels.register(operator, key, functools.partial(_call, extension, operator, own_key, has_cpu_code))


def _keys_in_front_of(own_key: str) -> tuple[str, ...]:
    """None of them hides a kernel. The one for a CPU build yields to a CUDA kernel that is registered later."""
    return {"CPU": (EXPLICIT,), IMPLICIT: ("AutogradCUDA", "CUDA")}.get(own_key, ("BackendSelect",))


def _call(*args: Any, **kwargs: Any) -> Any:
    from .serving import call  # a healthy job beside a CPU-only library never gets here

    return call(*args, **kwargs)


def _registered_by(image: mmap.mmap, extension: Extension) -> Iterator[tuple[str, str]]:
    """Each operator, with the key of the kernel that the library has given it for the card, or only for the CPU."""
    holds = functools.cache(lambda text: image.find(text.encode(), 0) >= 0)
    # Without kernels, a function for all devices works on the card, unless the library says that it cannot.
    for_any_device = (EXPLICIT, IMPLICIT) if extension.targets or says_it_lacks_cuda(extension.path) else ()
    for operator in torch._C._dispatch_get_all_op_names():
        if operator.startswith(("aten::", "prim")) or _has_kernel(operator, "BackendSelect"):
            continue
        own = ("CUDA",) if extension.targets else () if _runs_on(operator, "CUDA") else ("CPU",)
        key = next((key for key in (*own, *for_any_device) if _has_kernel(operator, key)), None)
        namespace, name, _ = split_name(operator)
        if key and holds(namespace):
            # torch keeps the source file of each registration, and the library holds that file's name.
            source = re.search(
                rf"(?m)^{key}(?:\[alias\])?: registered at (.+?):\d+ ::", torch._C._dispatch_dump(operator)
            )
            if holds(source[1]) and holds(name) if source else holds(f"{namespace}::{name}"):
                yield operator, key


def _has_cpu_code(image: mmap.mmap, operator: str) -> bool:
    """By a name such as scatter_cpu for scatter_max."""
    stem = split_name(operator)[1].strip("_").partition("_")[0]
    return bool(re.search(rb"%s\w{0,40}_(cpu|CPU)" % re.escape(stem.encode()), image))
