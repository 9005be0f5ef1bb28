"""What Triton's `cuda_utils` says of cards, and how it loads a kernel."""

from __future__ import annotations

import ctypes
from ctypes import c_void_p

from . import driver
from .driver import FunctionAttribute, LaunchAttribute

# Numbers of CUdevice_attribute.
_SHARED_MEMORY_ON_REQUEST, _OVERSIZED_SHARED_MEMORY, _MAJOR, _MINOR = 97, 150, 75, 76
_PROPERTIES = {
    "max_shared_mem": _SHARED_MEMORY_ON_REQUEST,
    "max_num_regs": 12,
    "multiprocessor_count": 16,
    "warpSize": 10,
    "sm_clock_rate": 13,
    "mem_clock_rate": 36,
    "mem_bus_width": 37,
}
_CARD_WITH_OVERSIZED_SHARED_MEMORY = (10, 7)
_DEFAULT_SHARED_MEMORY = 48 * 1024
_PREFER_SHARED_MEMORY = 1
_PRINTF_FIFO_SIZE = 1


def _attribute(number: int, device: int) -> int:
    return driver.ask("cuDeviceGetAttribute", number, driver.ask("cuDeviceGet", device))


def get_device_capability(device: int) -> tuple[int, int]:
    return _attribute(_MAJOR, device), _attribute(_MINOR, device)


def get_device_properties(source: str, device: int) -> dict[str, int]:
    numbers = dict(_PROPERTIES)
    if "MAX_OVERSIZED_SHARED" in source and get_device_capability(device) == _CARD_WITH_OVERSIZED_SHARED_MEMORY:
        numbers["max_shared_mem"] = _OVERSIZED_SHARED_MEMORY
    return {name: _attribute(number, device) for name, number in numbers.items()}


def get_current_device() -> int:
    driver.ensure_context()
    return driver.ask("cuCtxGetDevice")


def get_default_stream(device: int) -> int:
    driver.enter_primary_context(device)
    return 0


def is_stream_capturing(stream: int) -> bool:
    status = ctypes.c_int()
    driver.call("cuStreamIsCapturing", c_void_p(stream), ctypes.byref(status))
    return status.value != 0


def load_binary(source: str, name: str, image: bytes | str, shared: int, device: int) -> tuple[int, ...]:
    driver.ensure_context(device)
    module = driver.ask("cuModuleLoadData", image.encode() if isinstance(image, str) else image, kind=c_void_p)
    function = driver.ask("cuModuleGetFunction", c_void_p(module), name.encode(), kind=c_void_p)

    def read(attribute: FunctionAttribute) -> int:
        return driver.ask("cuFuncGetAttribute", attribute, c_void_p(function))

    def allow(attribute: FunctionAttribute, value: int) -> int:
        return int(driver.library().cuFuncSetAttribute(c_void_p(function), attribute, value))

    available = _attribute(_SHARED_MEMORY_ON_REQUEST, device)
    if min(shared, available) > _DEFAULT_SHARED_MEMORY:
        mode = FunctionAttribute.SHARED_MEMORY_MODE
        if mode.name not in source or allow(mode, driver.OVERSIZED_SHARED_MEMORY):  # older drivers refuse it
            driver.call("cuFuncSetCacheConfig", c_void_p(function), _PREFER_SHARED_MEMORY)
            dynamic = available - read(FunctionAttribute.SHARED_SIZE_BYTES)
            driver.check(allow(FunctionAttribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic))
    loaded = module, function, read(FunctionAttribute.NUM_REGS), read(FunctionAttribute.LOCAL_SIZE_BYTES) // 4
    threads = FunctionAttribute.MAX_THREADS_PER_BLOCK
    return (*loaded, read(threads)) if threads.name in source else loaded


def unload_module(module: int) -> None:
    driver.call("cuModuleUnload", c_void_p(module))


def max_active_clusters(function: int, shared: int, x: int, y: int = 1, z: int = 1) -> int:
    driver.call("cuFuncSetAttribute", c_void_p(function), FunctionAttribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, shared)
    driver.call("cuFuncSetAttribute", c_void_p(function), FunctionAttribute.NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
    attributes = driver.launch_attributes({LaunchAttribute.CLUSTER_DIMENSION: (x, y, z)})
    config = driver.CONFIG.pack(x, y, z, 4 * driver.WARP, 1, 1, shared, 0, ctypes.addressof(attributes), 1)
    return driver.ask("cuOccupancyMaxActiveClusters", c_void_p(function), config)


def set_printf_fifo_size(size: int) -> None:
    if size < 0:
        raise ValueError("fifo size must be non-negative")
    driver.ensure_context()
    # Once a kernel has printed, the driver refuses even the size that it has.
    if driver.ask("cuCtxGetLimit", _PRINTF_FIFO_SIZE, kind=ctypes.c_size_t) != size:
        driver.call("cuCtxSetLimit", _PRINTF_FIFO_SIZE, ctypes.c_size_t(size))
