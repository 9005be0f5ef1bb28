"""The cards that CUDA shows, asked in a child: starting CUDA in the parent would spoil its forks."""

import ctypes
import json
import sys

_MAJOR, _MINOR, _HAS_POOLS = 75, 76, 115  # CUdevice_attribute


def print_gpus() -> None:
    cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        if status := getattr(cuda, function)(ctypes.byref(answer), *arguments):
            sys.exit(f"{function}: error {status}")
        return answer.value

    cuda.cuInit(0)
    gpus, has_pools = [], True
    for ordinal in range(ask("cuDeviceGetCount")):
        device, name = ask("cuDeviceGet", ordinal), ctypes.create_string_buffer(256)
        cuda.cuDeviceGetName(name, len(name), device)
        arch = ask("cuDeviceGetAttribute", _MAJOR, device) * 10 + ask("cuDeviceGetAttribute", _MINOR, device)
        has_pools &= bool(ask("cuDeviceGetAttribute", _HAS_POOLS, device))
        gpus.append([name.value.decode(errors="replace"), arch])
    print(json.dumps({"cuda": ask("cuDriverGetVersion"), "gpus": gpus, "has_pools": has_pools}))
