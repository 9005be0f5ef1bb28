"""A kernel's arguments as C values. CPython's own converters do it, so a bad one raises what it does in Triton."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpuguard._core.dynamo import skip_frame

from . import driver

# By the letter that PyArg_ParseTuple knows each by.
C_TYPES: dict[str, Any] = {
    "b": ctypes.c_uint8,
    "B": ctypes.c_uint8,
    "h": ctypes.c_int16,
    "H": ctypes.c_uint16,
    "i": ctypes.c_int32,
    "I": ctypes.c_uint32,
    "l": ctypes.c_long,
    "L": ctypes.c_int64,
    "K": ctypes.c_uint64,
    "p": ctypes.c_int32,
    "f": ctypes.c_float,
    "d": ctypes.c_double,
    "O": ctypes.py_object,
}
_DEVICE_POINTER = 3


class Kind(NamedTuple):
    """How one parameter lies in the block that the driver reads."""

    code: str  # for `struct`
    c_type: Any = None  # narrows a number as a C cast does
    start: int = 0  # the first of the bytes that the kernel gets


POINTER = Kind("Q")
TENSOR_MAP = Kind("128s")
SCALARS = {
    "i8": Kind("b", ctypes.c_int8),
    "i16": Kind("h", ctypes.c_int16),
    "i32": Kind("i", ctypes.c_int32),
    "i64": Kind("q", ctypes.c_int64),
    "u8": Kind("B", ctypes.c_uint8),
    "u16": Kind("H", ctypes.c_uint16),
    "u32": Kind("I", ctypes.c_uint32),
    "u64": Kind("Q", ctypes.c_uint64),
    "fp16": Kind("e", ctypes.c_double),
    "bf16": Kind("f", ctypes.c_float, start=2),  # Triton truncates: it takes the upper half of a float
    "fp32": Kind("f", ctypes.c_float),
    "fp64": Kind("d", ctypes.c_double),
}


def parse_tuple(letters: str, args: Sequence[Any]) -> list[Any]:
    """What PyArg_ParseTuple gives, flat."""
    cells = [C_TYPES[letter]() for letter in letters if letter not in "()"]
    # CPython only lends the objects, and the cells do not own them: `args` keeps them alive.
    _parse_tuple(ctypes.py_object(args), letters.encode(), *map(ctypes.byref, cells))
    return [cell.value for cell in cells]


_parse_tuple = ctypes.pythonapi["PyArg_ParseTuple"]


def converter(name: str, c_type: Any) -> Callable[[Any], Any]:
    """A function of CPython's, such as PyLong_AsLong."""
    return ctypes.PYFUNCTYPE(c_type, ctypes.py_object)((name, ctypes.pythonapi))


as_uint64 = converter("PyLong_AsUnsignedLongLong", ctypes.c_uint64)


@skip_frame
def address_of(value: Any, position: int | None) -> int:
    """Where the current context finds a pointer argument. For pinned memory that may not be where the host does."""
    if value is None or isinstance(value, int):
        return int(as_uint64(value or 0))
    try:
        address = value.data_ptr()
    except Exception as error:
        raise TypeError("Pointer argument must be either uint64 or have data_ptr method") from error
    if not isinstance(address, int):
        raise TypeError("data_ptr method of Pointer object must return 64-bit int")
    if not address:
        return 0
    on_card = ctypes.c_uint64()
    status = driver.library().cuPointerGetAttribute(ctypes.byref(on_card), _DEVICE_POINTER, ctypes.c_uint64(address))
    if status == driver.INVALID_VALUE:
        place = "" if position is None else f" (at {position})"
        raise ValueError(f"Pointer argument{place} cannot be accessed from Triton (cpu tensor?)")
    driver.check(status)
    return on_card.value
