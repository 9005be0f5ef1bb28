"""Tensor maps, which describe a tensor to the copy engine of sm_90 and later.

Triton lists dimensions from the outermost, with strides in elements. The driver wants the reverse, in bytes.
"""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

from gpuguard._core.dynamo import skip_frame

from . import driver

SIZE = 128  # also its alignment
_NO_INTERLEAVE = 0
_PROMOTE_128_BYTES = 2
_UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2}  # by size
_SWIZZLES = {128: 3, 64: 2, 32: 1}  # by the bytes in a row of the block
_LAST_DRIVER_WITH_SMALL_TENSOR_BUG = 13010
_SMALL_TENSOR = 128 * 1024


class TensorMap:
    """Stands for Triton's PyCUtensorMap."""

    def __init__(self, content: bytes) -> None:
        self.content = content


@skip_frame
def content_of(value: Any) -> bytes:
    """From Triton 3.5 a descriptor arrives as the object that `fill_tma_descriptor` made."""
    kind = type(value)
    if kind is TensorMap:
        return bytes(value.content)
    if (kind.__module__, kind.__name__) == ("triton.backends.nvidia", "PyCUtensorMap"):  # from a cached cuda_utils
        return ctypes.string_at(id(value) + kind.__basicsize__ - SIZE, SIZE)
    raise TypeError(f"object must be of type PyCUtensorMap, got {kind.__name__}")


@skip_frame
def content_at_its_address(value: Any) -> bytes:
    """Up to Triton 3.4 a descriptor says where the host keeps it."""
    if not hasattr(value, "tma_desc_cpu_ptr"):
        raise TypeError("tma_desc_cpu_ptr() method does not exist")
    address = value.tma_desc_cpu_ptr()
    if not isinstance(address, int):
        raise TypeError("tma_desc_cpu_ptr() must return 64-bit int")
    if not address:
        raise ValueError("received NULL ptr from tma_desc_cpu_ptr()")
    if address % 64:
        raise ValueError("tma_desc_cpu_ptr() must be 64-byte aligned")
    return ctypes.string_at(address, SIZE)


def _reversed_array(code: str, values: Sequence[int], name: str) -> bytes:
    if not all(isinstance(value, int) for value in values):
        raise TypeError(f"{name} must be an int")
    mask = (1 << 8 * struct.calcsize(code)) - 1
    return struct.pack(f"{len(values)}{code}", *[value & mask for value in reversed(values)])


def _encode(
    mode: str, address: int, size: int, dtype: int, shape: Sequence[int], strides: Sequence[int], *rest: Any
) -> bytes:
    if len(strides) != len(shape):
        raise RuntimeError("Rank mismatch")
    extents = _reversed_array("Q", shape, "shape")
    steps = _reversed_array("Q", [0, *(size * stride for stride in strides[:-1])], "shape")
    memory = ctypes.create_string_buffer(2 * SIZE)
    start = -ctypes.addressof(memory) % SIZE
    encode = getattr(driver.library(), f"cuTensorMapEncode{mode}")
    status = encode(ctypes.byref(memory, start), dtype, len(shape), ctypes.c_void_p(address), extents, steps, *rest)
    if status:
        raise RuntimeError(
            f"Triton Error [CUDA]: Failed to create tensor map descriptor: {driver.error_text(status)}\n"
            f"address={address:#x} shape={list(shape)} strides={list(strides)} element size={size}"
        )
    return memory.raw[start : start + SIZE]


def tiled(
    address: int,
    swizzle: int,
    size: int,
    dtype: int,
    block: Sequence[int],
    shape: Sequence[int],
    strides: Sequence[int],
    padding: int = 0,
    promotion: int = _PROMOTE_128_BYTES,
) -> TensorMap:
    if len(block) != len(shape):
        raise RuntimeError("Rank mismatch")
    box = _reversed_array("I", block, "block size"), struct.pack("I", 1) * len(block)
    options = _NO_INTERLEAVE, swizzle, promotion, int(padding == 1)
    return TensorMap(_encode("Tiled", address, size, dtype, shape, strides, *box, *options))


def tiled_for_any_driver(*args: Any) -> TensorMap:
    """From 3.7 Triton clears a bit that drivers up to CUDA 13.1 set wrongly for a small tensor."""
    made = tiled(*args)
    _, _, size, _, _, shape, strides, _ = args
    last_byte = size * sum((extent - 1) * stride for extent, stride in zip(shape, [*strides[:-1], 1], strict=True))
    is_small = ctypes.c_int(last_byte).value + 1 < _SMALL_TENSOR  # Triton counts in a C int
    if is_small and driver.ask("cuDriverGetVersion") <= _LAST_DRIVER_WITH_SMALL_TENSOR_BUG:
        content = bytearray(made.content)
        content[10] &= ~(1 << 5)  # bit 21 of the second word
        made.content = bytes(content)
    return made


def im2col(
    address: int,
    swizzle: int,
    size: int,
    dtype: int,
    block: Sequence[int],
    shape: Sequence[int],
    strides: Sequence[int],
    padding: int,
    lower: Sequence[int],
    upper: Sequence[int],
    *rest: Any,
) -> TensorMap:
    """`rest` is the element strides, which in Triton 3.7 come after the numbers of channels and pixels."""
    *counts, element_strides = rest
    if not counts and len(block) != 2:
        raise RuntimeError("blockSize must have exactly 2 dimensions for im2col")
    if len(lower) != len(upper):
        raise RuntimeError("Pixel box corner rank mismatch")
    if len(element_strides) != len(shape):
        raise RuntimeError("elementStrides length must match tensor rank")
    corners = [_reversed_array("I", corner, "a pixel box's corner").ljust(20, b"\0") for corner in (lower, upper)]
    box = *corners, *(counts or reversed(block)), _reversed_array("I", element_strides, "an element stride")
    options = _NO_INTERLEAVE, swizzle, _PROMOTE_128_BYTES, int(padding == 1)
    return TensorMap(_encode("Im2col", address, size, dtype, shape, strides, *box, *options))


def _write(made: TensorMap, target: Any) -> None:
    """The target is an address, or in Triton 3.1 a buffer."""
    if isinstance(target, int):
        ctypes.memmove(target, made.content, SIZE)
    else:
        memoryview(target).cast("B")[:SIZE] = made.content


def fill(target: int, *args: Any) -> None:
    _write(tiled(*args), target)


def _unsigned_type(size: int) -> int:
    if size not in _UNSIGNED_TYPES:
        raise ValueError("elementSize must be 1, 2, or 4")
    return _UNSIGNED_TYPES[size]


def fill_1d(address: int, length: int, block: int, size: int, target: Any) -> None:
    _write(tiled(address, 0, size, _unsigned_type(size), [block], [length], [1], promotion=0), target)


def fill_2d(address: int, rows: int, columns: int, block_rows: int, block_columns: int, size: int, target: Any) -> None:
    """The kernel expects the widest swizzle that a row fills, and copies a longer row in pieces."""
    dtype, row = _unsigned_type(size), size * block_columns
    swizzle = next((swizzle for least, swizzle in _SWIZZLES.items() if row >= least), None)
    if swizzle is None:
        raise ValueError("block size too small.")
    block = [block_rows, min(row, max(_SWIZZLES)) // size]
    _write(tiled(address, swizzle, size, dtype, block, [rows, columns], [columns, 1]), target)
