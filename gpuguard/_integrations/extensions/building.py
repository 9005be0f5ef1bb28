"""torch.utils.cpp_extension, with which extensions are built at run time: its toolkit, and its lock."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from gpuguard._core import policy
from gpuguard._core.containment import contained
from gpuguard._core.patches import Patches

from . import SITE


def patch(cpp_extension: ModuleType, patches: Patches) -> None:
    """A program that only reads CUDA_HOME, to see whether it can build, gets torch's own answer."""

    def is_homeless(*args: Any, **kwargs: Any) -> bool:
        return cpp_extension.CUDA_HOME is None

    def has_cuda_source(*args: Any, **kwargs: Any) -> bool:
        return any(str(source).endswith(".cu") for source in kwargs.get("sources") or ())

    needs = {
        "_join_cuda_home": is_homeless,
        "_write_ninja_file_and_build_library": has_cuda_source,
        "CUDAExtension": lambda *args, **kwargs: True,
    }
    for name, needs_toolkit in needs.items():
        patches.wrap(cpp_extension, name, functools.partial(_with_toolkit, cpp_extension, needs_toolkit))
    if hasattr(cpp_extension, "FileBaton"):  # later releases have a lock that ends with its process
        from .build_lock import surviving

        patches.wrap(cpp_extension, "FileBaton", surviving)


def _with_toolkit(cpp_extension: Any, is_needed: Callable[..., bool], build: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(build)
    def building(*args: Any, **kwargs: Any) -> Any:
        if is_needed(*args, **kwargs) and policy.is_guarded(SITE):
            with contained(SITE, "choosing a CUDA toolkit"):
                from .toolkit import better_home

                cpp_extension.CUDA_HOME = (
                    better_home(cpp_extension.CUDA_HOME, "An extension") or cpp_extension.CUDA_HOME
                )
        return build(*args, **kwargs)

    return building
