"""What Triton passes to `launch`, and which of it the kernel gets. The variables keep the names of Triton's C.

Up to 3.6 Triton writes a C function for each signature. From 3.7 one function serves all, and is told the types.
"""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from . import tensor_maps
from .arguments import C_TYPES, POINTER, SCALARS, TENSOR_MAP, Kind, as_uint64, converter, parse_tuple
from .source import Unrecognised, check_vocabulary, find

CONSTEXPR, KERNEL, TUPLE = range(3)

SCRATCH = ("global_scratch_obj", "profile_scratch_obj")
_PLACE = ("gridX", "gridY", "gridZ", "_stream", "_function")
_FLAGS = ("launch_cooperative_grid", "launch_pdl")
_METADATA = ("kernel_metadata", "launch_metadata", "launch_enter_hook", "launch_exit_hook")
_HEADER = (*_PLACE, *_FLAGS, *_METADATA, *SCRATCH)
DIRECT_HEADER = (*_PLACE, *_METADATA)  # what a compiled kernel passes to its CudaLauncher, before its own arguments
_TYPES_BY_LETTER = dict(
    zip("bBhHiIlLKfd", ("u8", "u8", "i16", "u16", "i32", "u32", "i64", "i64", "u64", "fp32", "fp64"), strict=True)
)
_OTHER_NAMES = {"i1": "i32", "u1": "u32", "f32": "fp32"}


class Parameter(NamedTuple):
    name: str
    kind: Kind
    position: int | None = None  # as errors give it


class LaunchForm(NamedTuple):
    pattern: str  # unpacks the arguments of `launch`, as the left side of an assignment
    own_pattern: str  # the part of it that is the kernel's own arguments
    parameters: tuple[Parameter, ...]
    read: Callable[[tuple[Any, ...]], dict[str, Any]]  # does the same as C would, and raises as C would
    content_of_map: Callable[[Any], bytes]
    source: str


class Annotation(NamedTuple):
    """Stands for Triton's PyKernelArg."""

    nested_tuple: Sequence[Annotation] | None
    type: int = CONSTEXPR


@functools.lru_cache(maxsize=256)
def call_of_one_signature(source: str) -> LaunchForm:
    check_vocabulary(source)
    find(r'PyArg_ParseTuple\(kernel_metadata, "(iii|iiiiii)"', source, "known form of a kernel's metadata")
    letters, variables = find(r'PyArg_ParseTuple\(args, "([^"]*)",([^)]*)\)', source, "list of arguments").groups()
    names = re.findall(r"&(\w+)", variables)
    flat = letters.replace("(", "").replace(")", "")
    header = {name for name in names if not re.fullmatch(r"_arg\d+", name)}
    if not {*_PLACE, *_METADATA} <= header <= {*_HEADER} or len(flat) != len(names) or set(flat) - C_TYPES.keys():
        raise Unrecognised(f"its launch takes {', '.join(names)} as {letters}")
    passed = find(r"void \*params\[\] = \{(.*?)\}|void \*\*params = NULL", source, "list of parameters")[1] or ""
    letter_of = dict(zip(names, flat, strict=True))
    parameters = tuple(_parameter(name.strip(" &"), letter_of, source) for name in passed.split(",") if name.strip())
    remaining = iter(names)
    pattern = "".join({"(": "[", ")": "], "}.get(letter) or f"{next(remaining)}, " for letter in letters)

    def read(args: tuple[Any, ...]) -> dict[str, Any]:
        return dict(zip(names, parse_tuple(letters, args), strict=True))

    content_of_map = tensor_maps.content_at_its_address if "tma_desc_cpu_ptr" in source else tensor_maps.content_of
    return LaunchForm(pattern, pattern.split(", ", len(header))[-1], parameters, read, content_of_map, source)


def _parameter(passed: str, letter_of: dict[str, str], source: str) -> Parameter:
    if f"{passed}_obj" in SCRATCH and f"{passed}_obj" in letter_of:
        return Parameter(f"{passed}_obj", POINTER, -1)
    name = f"_{passed}"
    letter = letter_of.get(name, "")
    conversion = re.search(rf"= (\w+)\({name}(?:, (\d+))?\)", source)
    if conversion is None and letter in _TYPES_BY_LETTER:
        return Parameter(name, SCALARS[_TYPES_BY_LETTER[letter]])
    function = conversion[1] if conversion else ""
    if conversion and function == "getPointer":
        return Parameter(name, POINTER, int(conversion[2]))
    if kind := TENSOR_MAP if function == "getTmaDesc" else SCALARS.get(function.removeprefix("pack_")):
        return Parameter(name, kind)
    raise Unrecognised(f"it passes {passed} to the kernel in a new way")


def kind_of(name: str) -> Kind:
    if kind := POINTER if name[:1] == "*" else TENSOR_MAP if name == "nvTmaDesc" else SCALARS.get(_plain(name)):
        return kind
    raise RuntimeError(f"Unknown data type: {name!r}")


def _plain(name: str) -> str:
    return _OTHER_NAMES.get(name, name)


def check_common_launch(source: str) -> None:
    find(rf"num_params = num_args \+ {len(SCRATCH)};", source, "two scratch pointers after a kernel's arguments")
    types = set(re.findall(r'"(\w+)"', find(r"extraction_map\[\w+\] = \{(.*?)\};", source, "table of types")[1]))
    if new := {name for name in types if _plain(name) not in SCALARS} - {"nvTmaDesc"}:
        raise Unrecognised(f"it takes arguments of type {', '.join(sorted(new))}")


def call_of_annotations(annotations: Sequence[Annotation], types: Sequence[str], source: str) -> LaunchForm:
    own = tuple(Parameter(f"_arg{index}", kind_of(name)) for index, name in enumerate(types))
    converters = [_converter(_plain(name)) for name in types]

    def read(args: tuple[Any, ...]) -> dict[str, Any]:
        *header, _, _, kernel_args = parse_tuple("iiiKKpp" + "O" * 9, args)
        values = zip(own, converters, _flatten(annotations, kernel_args), strict=True)
        return dict(zip(_HEADER, header, strict=True)) | {each.name: convert(value) for each, convert, value in values}

    own_pattern = _pattern(annotations, (each.name for each in own))
    pattern = f"{', '.join(_HEADER)}, _, _, [{own_pattern}]"
    scratch = (Parameter(name, POINTER) for name in SCRATCH)
    return LaunchForm(pattern, own_pattern, (*own, *scratch), read, tensor_maps.content_of, source)


@functools.cache
def _converter(name: str) -> Callable[[Any], Any]:
    if name not in SCALARS:
        return lambda value: value
    if "f" in name:
        return converter("PyFloat_AsDouble", ctypes.c_double)
    if name[0] == "u":
        return as_uint64 if name == "u64" else converter("PyLong_AsUnsignedLong", ctypes.c_ulong)
    return (
        converter("PyLong_AsLongLong", ctypes.c_int64) if name == "i64" else converter("PyLong_AsLong", ctypes.c_long)
    )


def _pattern(annotations: Sequence[Annotation], names: Iterator[str]) -> str:
    def target(each: Annotation) -> str:
        if each.type == TUPLE:
            return f"[{_pattern(each.nested_tuple or (), names)}]"
        return next(names) if each.type == KERNEL else "_"

    return ", ".join(map(target, annotations))


def _flatten(annotations: Sequence[Annotation], values: Sequence[Any]) -> Iterator[Any]:
    """Triton reads no constant and counts nothing, so a caller may leave out the last constants, or pass more."""
    for index, each in enumerate(annotations):
        if each.type != CONSTEXPR and index >= len(values):
            raise TypeError(f"the kernel takes {len(annotations)} arguments ({len(values)} given)")
        if each.type == TUPLE:
            yield from _flatten(each.nested_tuple or (), values[index])
        elif each.type == KERNEL:
            yield values[index]
