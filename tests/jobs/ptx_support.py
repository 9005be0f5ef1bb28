"""Running PTX text on NumPy arrays through the driver alone. The driver's real ptxas vouches for the text."""

import ctypes
import json
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

HEADER = ".version 8.7\n.target sm_120a\n.address_size 64\n"
driver = ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    status = getattr(driver, name)(*arguments)
    assert status == 0, f"{name} gave {status}"


def load(text):
    module, context = ctypes.c_void_p(), ctypes.c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuModuleLoadData", ctypes.byref(module), (HEADER + text).encode())
    return module


def function_of(module, name):
    function = ctypes.c_void_p()
    call("cuModuleGetFunction", ctypes.byref(function), module, name.encode())
    return function


def kernel(name, body, directives=""):
    """In the body, `data` points to the one array, and `thread` and `block` are the x indices."""
    return f"""
    .entry {name}(.param .u64 array) {directives} {{
        .reg .b64 data; .reg .b32 thread, block;
        ld.param.u64 data, [array]; mov.u32 thread, %tid.x; mov.u32 block, %ctaid.x;
        {body}
    }}"""


def try_launch(function, array, grid=(1, 1, 1), block=(32, 1, 1), shared=0):
    """The launch's status, and the array's address on the card."""
    address, size = ctypes.c_void_p(), ctypes.c_size_t(array.nbytes)
    call("cuMemAlloc_v2", ctypes.byref(address), size)
    call("cuMemcpyHtoD_v2", address, array.ctypes.data_as(ctypes.c_void_p), size)
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(address))
    return driver.cuLaunchKernel(function, *grid, *block, shared, None, parameters, None), address


def launch(module, name, array, **shape):
    """The array as the kernel leaves it."""
    status, address = try_launch(function_of(module, name), array, **shape)
    assert status == 0
    call("cuCtxSynchronize")
    result = np.empty_like(array)
    call("cuMemcpyDtoH_v2", result.ctypes.data_as(ctypes.c_void_p), address, ctypes.c_size_t(array.nbytes))
    return result


def last_logged():
    return json.loads(Path(os.environ["SIMGPU_LOG"]).read_text().splitlines()[-1])


class Case(NamedTuple):
    """`text` computes d from a, b, c and e, or is just the mnemonic. The arrays' sizes give the registers' sizes."""

    text: str
    wanted: np.ndarray
    sources: tuple


def _register(name, array):
    return f".reg .pred {name};" if array.dtype == bool else f".reg .b{max(8 * array.itemsize, 16)} {name};"


def _lanewise_kernel(name, case):
    """Each thread has a row of 64-bit cells: its result, and then its sources."""
    names = "abce"[: len(case.sources)]
    lines = [
        ".reg .b64 row, cell; .reg .b32 number; mad.lo.u32 number, block, 32, thread;",
        f"mad.wide.u32 row, number, {8 * (len(names) + 1)}, data;",
        _register("d", case.wanted),
    ]
    for column, (source, array) in enumerate(zip(names, case.sources, strict=True), 1):
        lines += [_register(source, array), f"ld.global.b64 cell, [row + {8 * column}];"]
        narrowing = f"cvt.u{max(8 * array.itemsize, 16)}.u64 {source}, cell;"
        lines.append(f"setp.ne.b64 {source}, cell, 0;" if array.dtype == bool else narrowing)
    lines.append(case.text if ";" in case.text else f"{case.text} d, {', '.join(names)};")
    widening = f"cvt.u64.u{max(8 * case.wanted.itemsize, 16)} cell, d;"
    lines.append("selp.b64 cell, 1, 0, d;" if case.wanted.dtype == bool else widening)
    return kernel(name, "\n".join([*lines, "st.global.b64 [row], cell;"]))


def _bits(array):
    return np.ascontiguousarray(array).view(f"u{array.itemsize}")


def check(cases):
    """Bit for bit, except that one NaN is as good as another."""
    cases, complaints = list(cases), []
    module = load("".join(_lanewise_kernel(f"case{number}", case) for number, case in enumerate(cases)))
    for number, (text, wanted, sources) in enumerate(cases):
        rows = np.zeros((-(-len(wanted) // 32) * 32, len(sources) + 1), "u8")
        rows[: len(wanted), 1:] = np.stack([_bits(source).astype("u8") for source in sources], 1)
        rows = launch(module, f"case{number}", rows, grid=(len(rows) // 32, 1, 1))
        assert last_logged()["computed"], last_logged()
        got = rows[: len(wanted), 0].astype(f"u{wanted.itemsize}").view(wanted.dtype)
        for at in np.flatnonzero((_bits(got) != _bits(wanted)) & ~((got != got) & (wanted != wanted)))[:2]:
            complaints.append(f"{text} of {[source[at] for source in sources]} gave {got[at]!r}, not {wanted[at]!r}")
    assert not complaints, "\n".join(complaints)
