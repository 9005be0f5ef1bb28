"""Launching a loaded kernel through the CUDA driver, as Inductor's static launcher does, with the same arguments."""

import ctypes
import functools
import sys
from collections.abc import Sequence
from typing import Any

_WARP = 32
_C_TYPES: dict[str, Any] = {
    "b": ctypes.c_int8,
    "h": ctypes.c_int16,
    "i": ctypes.c_int32,
    "l": ctypes.c_int64,
    "B": ctypes.c_uint8,
    "H": ctypes.c_uint16,
    "I": ctypes.c_uint32,
    "K": ctypes.c_uint64,
    "f": ctypes.c_float,
    "d": ctypes.c_double,
    "O": ctypes.c_uint64,  # a tensor, an address or None
}


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def can_launch(types: str) -> bool:
    return set(types) <= _C_TYPES.keys()


def launch(
    function: int, x: int, y: int, z: int, warps: int, shared: int, types: str, args: Sequence[Any], stream: int
) -> None:
    if x * y * z <= 0:
        return
    values = [_C_TYPES[kind](_address(arg) if kind == "O" else arg) for kind, arg in zip(types, args, strict=True)]
    slots = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    _make_context_current(ctypes.c_void_p(stream))
    grid, block = (x, y, z), (_WARP * warps, 1, 1)
    _call("cuLaunchKernel", ctypes.c_void_p(function), *grid, *block, shared, ctypes.c_void_p(stream), slots, None)


def _address(pointer: Any) -> int:
    address: int = pointer.data_ptr() if hasattr(pointer, "data_ptr") else pointer or 0
    return address


def _make_context_current(stream: ctypes.c_void_p) -> None:
    """A thread of the backward pass may not have used the card yet."""
    context = ctypes.c_void_p()
    _call("cuCtxGetCurrent", ctypes.byref(context))
    if not context:
        _call("cuStreamGetCtx", stream, ctypes.byref(context))
        _call("cuCtxSetCurrent", context)


def _call(name: str, *args: Any) -> None:
    if status := getattr(_driver(), name)(*args):
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"CUDA driver error: {text.value.decode() if text.value else status}")
