"""The cards and the driver, as far as a side stack depends on them. The environment need not have nvidia-ml-py."""

import os
import sys

_DRIVER = "/proc/driver/nvidia"
_identity: list[str] = []


def identity() -> str:
    """It changes with the cards or the driver. Linux tells that without opening a card, which can take seconds."""
    if not _identity:
        try:
            models = [f"/sys/bus/pci/devices/{address}/device" for address in os.listdir(f"{_DRIVER}/gpus")]
            _identity.append(" ".join(sorted(map(_first_line, [f"{_DRIVER}/version", *models]))))
        except OSError:
            _identity.append(str(read()))
    return _identity[0]


def _first_line(path: str) -> str:
    with open(path, encoding="ascii", errors="replace") as file:
        return file.readline().strip()


def read() -> tuple[list[int], int]:
    """The architecture of every card, and the driver's CUDA release as NVML numbers it: 12040 for 12.4."""
    import ctypes

    windows = os.path.join(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32", "nvml.dll")
    try:
        nvml = ctypes.CDLL(windows if sys.platform == "win32" else "libnvidia-ml.so.1")
        if nvml.nvmlInitWithFlags(0):
            return [], 0
    except (OSError, AttributeError):
        return [], 0
    count, cuda, major, minor = (ctypes.c_int() for _ in range(4))
    card, archs = ctypes.c_void_p(), []
    nvml.nvmlSystemGetCudaDriverVersion(ctypes.byref(cuda))
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    for index in range(count.value):
        if not nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(card)):
            nvml.nvmlDeviceGetCudaComputeCapability(card, ctypes.byref(major), ctypes.byref(minor))
            archs.append(major.value * 10 + minor.value)
    nvml.nvmlShutdown()
    return sorted(archs), cuda.value
