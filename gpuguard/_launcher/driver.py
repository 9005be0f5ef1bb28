"""The CUDA driver's library. The numbers and layouts are those of cuda.h."""

import ctypes
import functools
import struct
import sys
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

INVALID_VALUE = 1
WARP = 32

# A CUlaunchConfig: grid; block and shared memory; stream; attributes and their number.
CONFIG = struct.Struct("=3i4i4xQQI4x")
_ATTRIBUTE = struct.Struct("=I4x3i52x")


class LaunchAttribute(IntEnum):
    COOPERATIVE = 2
    CLUSTER_DIMENSION = 4
    CLUSTER_SCHEDULING_POLICY_PREFERENCE = 5
    PROGRAMMATIC_STREAM_SERIALIZATION = 6
    SHARED_MEMORY_MODE = 18


class FunctionAttribute(IntEnum):
    MAX_THREADS_PER_BLOCK = 0
    SHARED_SIZE_BYTES = 1
    LOCAL_SIZE_BYTES = 3
    NUM_REGS = 4
    MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
    NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 14
    SHARED_MEMORY_MODE = 17


OVERSIZED_SHARED_MEMORY = 3  # a value of either SHARED_MEMORY_MODE


@functools.cache
def library() -> ctypes.CDLL:
    """No function has `argtypes`, which are slow: an int is passed as a C int, so wrap handles in `c_void_p`."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def error_text(status: int) -> str:
    text = ctypes.c_char_p()
    library().cuGetErrorString(status, ctypes.byref(text))
    return text.value.decode() if text.value else f"error {status}"


def check(status: int) -> None:
    if status:
        raise RuntimeError(f"Triton Error [CUDA]: {error_text(status)}")


def call(name: str, *args: Any) -> None:
    check(getattr(library(), name)(*args))


def ask(name: str, *args: Any, kind: Any = ctypes.c_int) -> int:
    """Call a function whose first parameter receives its answer."""
    answer = kind()
    call(name, ctypes.byref(answer), *args)
    return answer.value or 0


def enter_primary_context(device: int) -> None:
    call("cuCtxSetCurrent", ctypes.c_void_p(ask("cuDevicePrimaryCtxRetain", device, kind=ctypes.c_void_p)))


def ensure_context(device: int = 0) -> bool:
    """A thread that has not used the card yet has no context. Return whether this one lacked it."""
    if ask("cuCtxGetCurrent", kind=ctypes.c_void_p):
        return False
    enter_primary_context(device)
    return True


def launch_attributes(attributes: dict[LaunchAttribute, Sequence[int]]) -> ctypes.Array[ctypes.c_uint64]:
    packed = b"".join(_ATTRIBUTE.pack(name, *(*value, 0, 0)[:3]) for name, value in attributes.items())
    return (ctypes.c_uint64 * (len(packed) // 8)).from_buffer_copy(packed)
