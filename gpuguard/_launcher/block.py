"""The memory that the driver reads in a launch: the kernel's parameters, and after them the launch's configuration."""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

from . import driver, tensor_maps
from .arguments import TENSOR_MAP, parse_tuple
from .calls import LaunchForm
from .driver import FunctionAttribute, LaunchAttribute

_SPREAD = 1
_NON_PORTABLE_CLUSTER = 16
_LARGEST_USUAL_SHARED_MEMORY = 228 * 1024
_GEOMETRY = struct.Struct("=4i4x")  # the part of a configuration between its grid and its stream


class Layout:
    """One call of `pack_into` writes all that changes between launches: parameters, grid, geometry and stream."""

    def __init__(self, call: LaunchForm) -> None:
        codes, self.offsets = "=", []
        for parameter in call.parameters:
            alignment = tensor_maps.SIZE if parameter.kind is TENSOR_MAP else 8
            codes += f"{-struct.calcsize(codes) % alignment}x"
            self.offsets.append(struct.calcsize(codes) + parameter.kind.start)
            codes += parameter.kind.code
        codes += f"{-struct.calcsize(codes) % 8}x"
        self.config_offset = struct.calcsize(codes)
        self.pack_into = struct.Struct(f"{codes}3i{_GEOMETRY.size}sQ").pack_into


class Block:
    """Belongs to one thread, since the driver reads it while other threads run, and to one loaded kernel."""

    __slots__ = ("_attributes", "cluster", "config", "device", "function", "geometry", "key", "memory", "parameters")

    def __init__(self, layout: Layout, source: str, key: tuple[Any, ...]) -> None:
        self.key = key
        function, metadata, is_cooperative, is_dependent = key
        warps, blocks, shared, *cluster = parse_tuple("i" * (6 if "clusterDimX" in source else 3), tuple(metadata))
        self.function = ctypes.c_void_p(function)
        self.device = driver.ask("cuCtxGetDevice")
        self.geometry = _GEOMETRY.pack(driver.WARP * warps, 1, 1, shared)
        self.cluster = (cluster or [blocks, 1, 1]) if blocks != 1 else None

        attributes: dict[LaunchAttribute, Sequence[int]] = {}
        if shared > _LARGEST_USUAL_SHARED_MEMORY and LaunchAttribute.SHARED_MEMORY_MODE.name in source:
            attributes[LaunchAttribute.SHARED_MEMORY_MODE] = [driver.OVERSIZED_SHARED_MEMORY]
        if is_dependent:
            attributes[LaunchAttribute.PROGRAMMATIC_STREAM_SERIALIZATION] = [1]
        if is_cooperative:
            attributes[LaunchAttribute.COOPERATIVE] = [1]
        if self.cluster:
            attributes[LaunchAttribute.CLUSTER_DIMENSION] = self.cluster
            attributes[LaunchAttribute.CLUSTER_SCHEDULING_POLICY_PREFERENCE] = [_SPREAD]
        allowing = FunctionAttribute.NON_PORTABLE_CLUSTER_SIZE_ALLOWED
        if blocks == _NON_PORTABLE_CLUSTER and allowing.name in source:
            driver.call("cuFuncSetAttribute", self.function, allowing, 1)
        self._attributes = driver.launch_attributes(attributes)

        size = layout.config_offset + driver.CONFIG.size
        spacious = ctypes.create_string_buffer(size + tensor_maps.SIZE)
        aligned = (ctypes.c_char * size).from_buffer(spacious, -ctypes.addressof(spacious) % tensor_maps.SIZE)
        self.memory = memoryview(aligned).cast("B")
        listed = ctypes.addressof(self._attributes), len(attributes)
        driver.CONFIG.pack_into(self.memory, layout.config_offset, *[0] * 8, *listed)
        self.config = ctypes.byref(aligned, layout.config_offset)
        addresses = [ctypes.addressof(aligned) + offset for offset in layout.offsets]
        self.parameters = ctypes.byref((ctypes.c_void_p * len(addresses))(*addresses))

    def in_blocks(self, *grid: Any) -> list[int]:
        """Triton's grid counts clusters, and the driver's counts blocks."""
        return [count.__index__() * size for count, size in zip(grid, self.cluster or (1, 1, 1), strict=True)]

    def launch(self) -> int:
        return int(driver.library().cuLaunchKernelEx(self.config, self.function, self.parameters, None))

    def recover(self, status: int) -> None:
        """Raise the driver's error, unless it came of another library having taken the thread's context away."""
        driver.check(self.launch() if driver.ensure_context() else status)
