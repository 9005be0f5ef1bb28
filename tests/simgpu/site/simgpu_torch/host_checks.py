"""A dry run of an op's real CUDA kernel, so that its host code refuses what it would refuse on a card.

In a dry run the simulator's launches compute nothing, and its copies write nothing. So the run leaves the
arguments as they were, and ends early where it needs a value from the card, or a library that cannot start here.
"""

from __future__ import annotations

import ctypes
import functools
import os
import re
import threading
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from . import native

Dtypes = list[torch.dtype | None] | None  # of an op's results; None where the dry run ended early

MAX_REMEMBERED = 100_000
KERNEL_BYTES = 32  # c10::KernelFunction starts with its functor and three function pointers
SPARE_KEY = "IPU"  # a back end that no tensor here has
BEYOND_THE_SIMULATOR = re.compile(
    r"CUDA (driver )?error|cudaError|operation not supported"
    r"|(cublas|cudnn|cusolver|cufft|cusparse)\w*[_ ](status|error)"
    r"|pybind_utils",  # a scalar that the host code has put on the card cannot pass through a Python kernel
    re.IGNORECASE,
)


class NeedsValues(Exception):
    pass


class _DryRun(threading.local):
    is_on = False


dry_run = _DryRun()
_passed: dict[Hashable, Dtypes] = {}
_cuda_kernels: dict[str, int] = {}
_lock = threading.Lock()

# ---- Keeping a replaced kernel callable, for which torch before 2.9 has no interface ----

_torch = ctypes.PyDLL(os.path.join(torch.__path__[0], "lib", "libtorch_cpu.so"))
_pointer, _text = ctypes.c_void_p, ctypes.c_char_p
_dispatcher = ctypes.PYFUNCTYPE(_pointer)(("_ZN3c1010Dispatcher13realSingletonEv", _torch))()
_find_schema = ctypes.PYFUNCTYPE(_pointer, _pointer, _pointer, _text, _text)(
    ("_ZN3c1010Dispatcher17findSchemaOrThrowEPKcS2_", _torch)
)
_kernel_for_key = ctypes.PYFUNCTYPE(_pointer, _pointer, ctypes.c_uint16)(
    ("_ZNK3c104impl13OperatorEntry20kernelForDispatchKeyENS_11DispatchKeyE", _torch)
)


def _address_of_kernel(qualified: str, key: str) -> int:
    name, _, overload = qualified.partition(".")
    handle = (_pointer * 2)()  # c10::OperatorHandle, whose first member leads to the OperatorEntry
    _find_schema(handle, _dispatcher, name.encode(), overload.encode())
    return _kernel_for_key(handle[0], int(getattr(torch._C.DispatchKey, key)))


def note_cuda_kernel(qualified: str, key: str = "CUDA") -> None:
    """Call this before the kernel is replaced. The dispatcher keeps it, at the same address, beneath the new one."""
    _cuda_kernels[qualified] = _address_of_kernel(qualified, key)


@functools.cache
def _spare_library() -> torch.library.Library:
    return torch.library.Library("aten", "IMPL")


@functools.cache
def _move_to_spare_key(qualified: str) -> bool:
    """Register a placeholder under the spare key, and let it change places with the real kernel."""
    with _lock:
        if (real := _cuda_kernels.pop(qualified, None)) is None:
            return torch._C._dispatch_has_kernel_for_dispatch_key(qualified, SPARE_KEY)
        _spare_library().m.impl(qualified.removeprefix("aten::"), SPARE_KEY, lambda *args, **kwargs: None)
        spare = _address_of_kernel(qualified, SPARE_KEY)
        placeholder = ctypes.string_at(spare, KERNEL_BYTES)
        ctypes.memmove(spare, real, KERNEL_BYTES)
        ctypes.memmove(real, placeholder, KERNEL_BYTES)
        return True


# ---- The dry run ----


def call_cuda_kernel(op: OpOverload, arguments: dict[str, Any]) -> Any:
    if not _move_to_spare_key(op.name()):
        raise NeedsValues
    return op._op_dk(getattr(torch._C.DispatchKey, SPARE_KEY), **arguments)


def _as_the_host_sees(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.dtype, value.is_cuda, value.size(), value.stride()
    if isinstance(value, (list, tuple)):
        return tuple(map(_as_the_host_sees, value))
    return value if isinstance(value, (int, str, torch.dtype, torch.memory_format)) else type(value)


def check(op: OpOverload, arguments: dict[str, Any], generator: torch.Generator | None) -> Dtypes:
    """Raise what the op's host code raises. Arguments like those of an earlier call that passed are not tried again."""
    call = op, torch._C._get_deterministic_algorithms(), *map(_as_the_host_sees, arguments.values())
    if call in _passed:
        return _passed[call]
    offset, dtypes = generator and generator.get_offset(), None
    dry_run.is_on = True
    native.set_dry_run(True)
    try:
        results = call_cuda_kernel(op, arguments)
        dtypes = [getattr(each, "dtype", None) for each in (results if isinstance(results, tuple) else [results])]
    except NeedsValues:
        pass
    except RuntimeError as error:
        if not BEYOND_THE_SIMULATOR.search(str(error)):
            raise
    finally:
        dry_run.is_on = False
        native.set_dry_run(False)
        if generator:
            generator.set_offset(offset)
    if len(_passed) >= MAX_REMEMBERED:
        _passed.clear()
    _passed[call] = dtypes
    return dtypes
