"""Reading the C that Triton wanted to build, and refusing any that does what this package does not."""

import re

from .driver import FunctionAttribute, LaunchAttribute

_DRIVER_CALLS = re.compile(
    r"cu(Ctx(Get|Set)(Current|Limit)|CtxGetDevice|Device(Get|GetAttribute|PrimaryCtxRetain)|DriverGetVersion"
    r"|Func(GetAttribute|SetAttribute|SetCacheConfig)|GetErrorString|LaunchKernel(Ex|ExHandle)?"
    r"|Module(GetFunction|LoadData|Unload)|OccupancyMaxActiveClusters|PointerGetAttribute|StreamIsCapturing"
    r"|TensorMapEncode(Im2col|Tiled))"
)


class Unrecognised(Exception):
    """This release of Triton cannot be launched for. The text says what is new in it."""


def check_vocabulary(source: str) -> None:
    new = {name for name in re.findall(r"\b(cu[A-Z]\w*)\(", source) if not _DRIVER_CALLS.fullmatch(name)}
    for prefix, known in (("CU_LAUNCH_ATTRIBUTE_", LaunchAttribute), ("CU_FUNC_ATTRIBUTE_", FunctionAttribute)):
        new |= {prefix + name for name in re.findall(rf"\b{prefix}(\w+)", source) if name not in known.__members__}
    if new:
        raise Unrecognised(f"it uses {', '.join(sorted(new))}")


def find(pattern: str, source: str, what: str) -> re.Match[str]:
    if found := re.search(pattern, source, re.DOTALL):
        return found
    raise Unrecognised(f"it has no {what}")


def exported_functions(source: str) -> dict[str, str]:
    """The module's functions by their Python names, each with the format in which it parses its arguments."""
    formats = {}
    for name, function in re.findall(r'\{\s*"(\w+)",\s*(\w+),\s*METH_', source):
        parsing = rf'\b{function}\(PyObject.*?PyArg_ParseTuple\(args,\s*"([^"]*)"'
        formats[name] = find(parsing, source, f"format for the arguments of {name}")[1]
    return formats
